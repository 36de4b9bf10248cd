"""All stack-frame inspection: values that PyKEEN's pipeline has, and passes to no hook."""

import traceback
from collections.abc import Mapping
from typing import Any

from torch import Tensor

_PIPELINE_MODULE = "pykeen.pipeline.api"


def find_caller_locals(module: str, function: str) -> Mapping[str, Any] | None:
    """Return the local variables of the innermost active call of ``module.function`` in this thread, if any."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return frame.f_locals
    return None


def find_validation_triples(training_triples: Tensor) -> Tensor | None:
    """Return the validation triples of the active pipeline, if it trains on ``training_triples``: shape (n, 3)."""
    variables = find_caller_locals(_PIPELINE_MODULE, "pipeline") or {}
    if getattr(variables.get("training"), "mapped_triples", None) is not training_triples:
        return None
    return getattr(variables["validation"], "mapped_triples", training_triples[:0])


def find_filter_triples() -> list[Tensor]:
    """Return what the pipeline's final evaluation would pass to a filtering evaluator: tensors of shape (n, 3)."""
    if (variables := find_caller_locals(_PIPELINE_MODULE, "_handle_evaluation")) is None:
        return []
    filters_validation = all(variables[x] for x in ("use_testing_data", "filter_validation_when_testing", "validation"))
    return [variables[name].mapped_triples for name in ("training", "validation")[: 1 + filters_validation]]


def is_training_loop_active() -> bool:
    """Whether the caller runs within a PyKEEN training loop, for example in its early stopper."""
    return find_caller_locals("pykeen.training.training_loop", "_train") is not None
