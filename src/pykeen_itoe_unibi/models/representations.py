"""The arguments of a model's embedding tables."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from pykeen.nn import Embedding, representation_resolver
from pykeen.nn.init import PretrainedInitializer
from pykeen.utils import upgrade_to_sequence
from torch import Tensor, nn


def create_table_kwargs(shape: Sequence[int], std: float) -> dict[str, Any]:
    """Return the arguments of an embedding table whose rows have ``shape`` and are initialized from N(0, std²)."""
    return {"shape": tuple(shape), "initializer": partial(nn.init.normal_, std=std) if std else nn.init.zeros_}


def pop_entity_representation(
    kwargs: dict[str, Any], num_entities: int, dim: int, std: float
) -> tuple[int, Any, dict[str, Any]]:
    """Remove PyKEEN's ``entity_*`` arguments from ``kwargs``, and return the dimension, hint and arguments they give.

    Pretrained vectors and custom representations have their own dimension, which overrides ``dim``.
    """
    hints, arguments = (kwargs.pop(f"entity_representations{suffix}", None) for suffix in ("", "_kwargs"))
    (hint, *other_hints), (options, *_) = upgrade_to_sequence(hints), upgrade_to_sequence(arguments)
    if any(x is not None for x in other_hints):
        raise ValueError("entity_representations takes one representation, the vectors: the model creates any biases.")
    options = dict(options or {})
    for name in ("initializer", "initializer_kwargs", "constrainer", "constrainer_kwargs"):
        if (value := kwargs.pop(f"entity_{name}", None)) is not None:
            options[name] = PretrainedInitializer(value) if isinstance(value, Tensor) else value
    if not isinstance(hint, nn.Module) and representation_resolver.lookup(hint) is Embedding:
        shape: Any = getattr(options.get("initializer"), "tensor", torch.empty(0, dim)).shape[1:]
        shape = upgrade_to_sequence(options.pop("embedding_dim", None) or options.pop("shape", None) or tuple(shape))
        options = create_table_kwargs(shape, std) | options
    else:
        hint = hint if isinstance(hint, nn.Module) else representation_resolver.make(hint, options, max_id=num_entities)
        shape, options = hint.shape, {}
    if len(shape) != 1:
        raise ValueError(f"An entity is one vector, but its representation has the shape {tuple(shape)}.")
    return int(shape[0]), hint, options
