"""The models. Each has a directory with its interaction, its preset and its analyses."""

lazy from .base import Analysis, GraphModel
lazy from .presets import Preset
lazy from .state import InferenceState
