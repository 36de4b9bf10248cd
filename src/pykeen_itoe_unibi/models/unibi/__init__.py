"""UniBi."""

lazy from .model import UniBi
