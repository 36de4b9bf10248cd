"""ItôE."""

lazy from .model import ItoE
