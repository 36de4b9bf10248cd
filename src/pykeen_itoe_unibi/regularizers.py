"""DURA and N3, which penalize the head, relation and tail of each triple jointly."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pykeen.regularizers import Regularizer
from torch import Tensor

from .utils import require_within, squared_norm


@dataclass
class Factors:
    """The vectors of a batch that a regularizer may penalize. Callables are evaluated only if it needs them."""

    #: h and Rᵀh, shape: (num_queries, dim).
    head: Callable[[], Tensor]
    image: Callable[[], Tensor]
    #: The relation parameters, and each query's row in them, of shape (num_queries,).
    relation_tables: Sequence[Tensor]
    relation_indices: Tensor
    #: t and R t, shape: (num_triples, dim). None if the batch has no tails, or the model has no matrix R.
    tail: Callable[[], Tensor | None] = lambda: None
    preimage: Callable[[], Tensor | None] = lambda: None
    #: Each triple's query, if triples share queries, shape: (num_triples,).
    query_indices: Tensor | None = None
    #: Each triple's weight in the mean, which is 0 for padding, shape: (num_triples,).
    triple_weights: Tensor | None = None

    def compute_mean(self, values: Tensor, per_query: bool = True) -> Tensor:
        """Average ``values`` over the triples: (num_queries,) if ``per_query``, else (num_triples,) -> ()."""
        if per_query and self.query_indices is not None:
            values = values.index_select(0, self.query_indices)
        return values.mean() if self.triple_weights is None else (values * self.triple_weights).sum()

    def list_vectors(self) -> list[Tensor]:
        """Return the heads, images and tails, which is what PyKEEN's own regularizers get: each of shape (n, dim)."""
        return [x for x in (self.head(), self.image(), self.tail()) if x is not None]


class TripleRegularizer(Regularizer):
    """A regularizer of complete triples."""

    def __init__(self, weight: float, **kwargs: Any) -> None:
        require_within("The regularizer's weight", weight, 0)
        super().__init__(weight=float(weight), **kwargs)

    @abstractmethod
    def compute_penalty(self, factors: Factors) -> Tensor:
        """Return the mean penalty of a triple, not yet multiplied by ``weight``: shape ()."""

    def update_from_factors(self, factors: Factors) -> None:
        """Add a batch to the regularization term that PyKEEN's training loops collect."""
        if self.training and torch.is_grad_enabled():
            self.regularization_term: Tensor = self.regularization_term + self.compute_penalty(factors)
            self.updated = True


class DURARegularizer(TripleRegularizer):
    """The duality-induced regularizer, with the four weights of UniBi's Eq. 27.

    The penalty is ``head·‖h‖² + tail·‖t‖² + image·‖Rᵀh‖² + preimage·‖Rt‖²``. For ItôE the image is the end point of
    the drift, and there is no preimage.

    :param weight: the factor of the whole penalty.
    """

    __module__ = "pykeen_itoe_unibi.public"  # the module name in pickles
    hpo_default = {"weight": {"type": float, "low": 0.01, "high": 4.0, "log": True}}

    def __init__(
        self,
        weight: float = 1.0,
        head: float = 1.0,
        tail: float = 1.0,
        image: float = 1.0,
        preimage: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, **kwargs)
        #: The coefficient of each term. Pickles store this attribute by name.
        self.shares = {"head": head, "tail": tail, "image": image, "preimage": preimage}
        for name, coefficient in self.shares.items():
            require_within(f"DURA's {name} weight", coefficient, 0)

    def extra_repr(self) -> str:
        return f"weight={self.weight.item():g}, {self.shares}"

    def forward(self, x: Tensor) -> Tensor:
        raise ValueError("DURA needs complete triples: with PyKEEN's own models, use training_loop='OneVsAll'.")

    def compute_penalty(self, factors: Factors) -> Tensor:
        total = torch.zeros_like(self.weight)
        for name, coefficient in self.shares.items():
            if coefficient and (vectors := getattr(factors, name)()) is not None:
                total = total + coefficient * factors.compute_mean(squared_norm(vectors), name in ("head", "image"))
        return total


def _sum_cubes(x: Tensor) -> Tensor:
    """Sum the cubed absolute values of each row: (n, ...) -> (n,)."""
    return x.abs().pow(3).reshape(len(x), -1).sum(-1)


class N3Regularizer(TripleRegularizer):
    """The weighted nuclear 3-norm: the sum of the cubed absolute entries of head, relation and tail.

    :param weight: the factor of the penalty.
    """

    __module__ = "pykeen_itoe_unibi.public"  # the module name in pickles
    hpo_default = {"weight": {"type": float, "low": 1e-4, "high": 0.3, "log": True}}

    def __init__(self, weight: float = 0.01, **kwargs: Any) -> None:
        super().__init__(weight, **kwargs)

    def extra_repr(self) -> str:
        return f"weight={self.weight.item():g}"

    def forward(self, x: Tensor) -> Tensor:
        """Return the mean penalty of some vectors: (..., dim) -> ()."""
        return x.abs().pow(3).sum(-1).mean()

    def compute_penalty(self, factors: Factors) -> Tensor:
        per_query, tail = _sum_cubes(factors.head()), factors.tail()
        for table in factors.relation_tables:
            per_query = per_query + _sum_cubes(table).index_select(0, factors.relation_indices)
        return factors.compute_mean(per_query) + (0 if tail is None else factors.compute_mean(_sum_cubes(tail), False))
