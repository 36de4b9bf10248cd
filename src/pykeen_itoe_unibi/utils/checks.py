"""Validation of arguments and scores."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import torch
from torch import Tensor


class NonFiniteScoreError(RuntimeError):
    """A model returned a NaN or infinite score. As a ``RuntimeError``, it fails one HPO trial and not the study."""


def require_finite(scores: Tensor) -> Tensor:
    """Check that all scores are finite, since PyKEEN would rank a NaN first.

    :param scores: shape: (...).
    :return: ``scores``, unchanged.
    :raises NonFiniteScoreError: if a score is NaN or infinite.
    """
    # The sum is a fast check. It can overflow on finite scores, so the elementwise check confirms it.
    if not torch.isfinite(scores.detach().sum()) and not torch.isfinite(scores).all():
        raise NonFiniteScoreError("The model returned a NaN or infinite score. Retrain it with a lower learning rate.")
    return scores


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise a ``ValueError`` that names the parameter unless ``value`` is in ``choices``."""
    if value not in list(choices):
        raise ValueError(f"Unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}.")


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise a ``ValueError`` that names the parameter unless ``value`` is an integer of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def require_positive(name: str, value: object) -> None:
    """Raise a ``ValueError`` that names the parameter unless ``value`` is a finite positive number."""
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}.")


def require_within(name: str, value: object, low: float, high: float = math.inf) -> None:
    """Raise a ``ValueError`` that names the parameter unless ``value`` is a number in [``low``, ``high``]."""
    if not isinstance(value, Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low} to {high}, not {value!r}.")
