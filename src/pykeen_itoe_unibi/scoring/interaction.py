"""Factorized interactions: each query and each candidate is encoded once, and their scores are one matrix product::

    score = scale · link(query · candidate) + query offset + candidate offset

PyKEEN's ``score_*`` methods, the training loop, the evaluator and top-k prediction all use these steps.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from pykeen.nn.modules import Interaction
from pykeen.utils import upgrade_to_sequence
from torch import Tensor

from ..geometry.links import Link, apply_link
from ..utils import compute_inner_products, dot, require_finite

#: One tensor of shape (n, ...) for each entity or relation representation of an interaction.
type Tables = Sequence[Tensor]
#: Heads that are encoded at a time on a CPU, so that they stay in the cache.
_CPU_HEAD_CHUNK_SIZE = 8192


@dataclass
class _Encoding:
    #: Shape: (n, dim).
    vectors: Tensor
    #: Added to the scores, shape: (n,).
    offset: Tensor | None = None

    def _get_tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: function(value) for name, value in self._get_tensors().items()})

    @classmethod
    def concatenate(cls, chunks: Iterable[Self], num_rows: int) -> Self:
        """Concatenate chunks of ``num_rows`` rows in total, of which only one is in memory at a time."""
        tensors, start = dict[str, Tensor](), 0
        for chunk in chunks:
            for name, value in chunk._get_tensors().items():
                if name not in tensors:
                    tensors[name] = value.new_empty(num_rows, *value.shape[1:])
                tensors[name][start : start + len(value)] = value
            start += len(chunk.vectors)
        return cls(**tensors)

    def take(self, rows: Tensor) -> Self:
        """Select ``rows``, of shape (m,)."""
        return self._map_tensors(lambda x: x.index_select(0, rows))

    def take_terms(self, rows: Tensor) -> Self:
        """As :meth:`take`, without copying the vectors, for use with precomputed products."""
        return replace(self, vectors=self.vectors[:, :0]).take(rows)

    def split(self, sizes: list[int]) -> list[Self]:
        chunks = {name: value.split(sizes) for name, value in self._get_tensors().items()}
        return [replace(self, **{name: chunk[i] for name, chunk in chunks.items()}) for i in range(len(sizes))]

    def reshape(self, shape: Sequence[int]) -> Self:
        """Reshape the leading axis to ``shape``."""
        return self._map_tensors(lambda x: x.reshape((*shape, *x.shape[1:])))


@dataclass
class Candidates(_Encoding):
    """Encoded entities: ``vectors`` of shape (n, dim), and optionally a score ``offset`` of shape (n,)."""


@dataclass
class Queries(_Encoding):
    """Encoded (head, relation) pairs: ``vectors`` of shape (n, dim), and optionally an ``offset`` and a ``scale``."""

    #: Multiplies the linked products, shape: (n,).
    scale: Tensor | None = None


@dataclass
class QueryEncoding:
    """Encoded queries, with the vectors that regularizers penalize."""

    #: The heads, and their images under the relations, shape: (n, dim).
    head: Tensor
    image: Tensor
    queries: Queries


class FactorizedInteraction(Interaction):
    """An interaction whose score factorizes into a query encoding and a candidate encoding."""

    #: An elementwise function of the inner product.
    link: Link | None = None
    #: Whether bfloat16 products are precise enough. Distances, being small differences of large terms, are not.
    tolerates_bfloat16 = False

    @property
    def product_sign(self) -> int:
        """1 if the score increases with the inner product, and -1 if it decreases."""
        return 1

    def prepare_relations(self, relations: Tables) -> Any:
        """Precompute what depends on the relations alone, from tables of shape (num_relations, ...)."""
        return relations

    @abstractmethod
    def encode_queries(
        self, heads: Tables, relations: Any, indices: Tensor, encoded_heads: Candidates | None = None
    ) -> QueryEncoding:
        """Encode the queries ``(heads[i], relations[indices[i]])``.

        :param heads: tables of shape (n, ...).
        :param relations: the result of :meth:`prepare_relations`.
        :param indices: shape (n,).
        :param encoded_heads: ``encode_candidates(heads)``, if the caller has it.
        """

    def encode_candidates(self, entities: Tables) -> Candidates:
        """Encode entities, from tables of shape (n, ...)."""
        return Candidates(entities[0])

    def get_tail_factor(self, entities: Tables, encoded: Candidates) -> Tensor:
        """Return the tail vectors that regularizers penalize: shape (n, dim)."""
        return entities[0]

    def compute_preimage(self, tails: Tensor, relations: Any, indices: Tensor) -> Tensor | None:
        """Return R t if a relation is a matrix R: (n, dim), (n,) -> (n, dim)."""
        return None

    def score_heads(self, heads: Tables, relations: Any, indices: Tensor, tails: Tables) -> Tensor:
        """Score every head for each pair ``(relations[indices[i]], tails[i])``: shape (num_pairs, num_heads)."""
        num_heads = len(heads[0])
        if num_heads > _CPU_HEAD_CHUNK_SIZE and indices.is_cpu:
            chunks = zip(*(table.split(_CPU_HEAD_CHUNK_SIZE) for table in heads), strict=True)
            return torch.cat([self.score_heads(chunk, relations, indices, tails) for chunk in chunks], dim=1)
        targets, order = self.encode_candidates(tails), indices.argsort()
        distinct, sizes = indices[order].unique_consecutive(return_counts=True)
        blocks = [
            self.score_all(self.encode_for_relation(heads, relations, index), targets.take(rows)).T
            for index, rows in zip(distinct, order.split(sizes.tolist()), strict=True)
        ]
        return torch.cat(blocks).index_select(0, order.argsort()) if blocks else heads[0].new_empty(0, num_heads)

    def encode_for_relation(self, heads: Tables, relations: Any, index: Tensor) -> Queries:
        """Encode the queries of many heads and the one relation at ``index``, of shape ()."""
        return self.encode_queries(heads, relations, index.expand(len(heads[0]))).queries

    def score_relations(
        self, heads: Tables, relations: Any, count: int, tails: Candidates, rows: Tensor | None = None
    ) -> Tensor:
        """Score all ``count`` relations for each pair of a head and ``tails[i]``: shape (num_pairs, count).

        :param rows: each pair's row in ``heads``, shape: (num_pairs,). By default i.
        """
        indices = torch.arange(count, device=heads[0].device).repeat(len(heads[0]))
        repeated = [table.repeat_interleave(count, 0) for table in heads]
        queries = self.encode_queries(repeated, relations, indices).queries.reshape((len(heads[0]), count))
        return self.score_pairs(queries if rows is None else queries.take(rows), tails.reshape((len(tails.vectors), 1)))

    def score_pairs(self, queries: Queries, candidates: Candidates) -> Tensor:
        """Score queries against candidates whose leading axes broadcast to (...): shape (...)."""
        return self.convert_products(dot(queries.vectors, candidates.vectors), queries, candidates)

    def score_all(self, queries: Queries, candidates: Candidates) -> Tensor:
        """Score every query against every candidate: shape (num_queries, num_candidates)."""
        products = compute_inner_products(queries.vectors, candidates.vectors)
        return self.convert_products(products, queries.reshape((len(products), 1)), candidates)

    def score_entities(self, queries: Queries, entities: Tables) -> Tensor:
        """As :meth:`score_all`, for entities that are not yet encoded."""
        return self.score_all(queries, self.encode_candidates(entities))

    def convert_products(self, products: Tensor, queries: Queries, candidates: Candidates) -> Tensor:
        """Apply the link, the scale and the offsets to inner products, possibly in place: (...) -> (...)."""
        scores = products if self.link is None else apply_link(self.link, products)
        if queries.scale is not None:
            scores = scores * queries.scale if torch.is_grad_enabled() else scores.mul_(queries.scale)
        for offset in (queries.offset, candidates.offset):
            if offset is not None:
                scores = scores.add_(offset)
        return self.check_scores(scores)

    def check_scores(self, scores: Tensor) -> Tensor:
        """Return scores of any shape, which must be finite in evaluation mode. The training loop checks the loss."""
        return scores if self.training else require_finite(scores)

    def forward(self, h: Any, r: Any, t: Any) -> Tensor:
        """Score representations whose leading axes broadcast to (...), as PyKEEN passes them: shape (...)."""
        heads, head_shape = _flatten_tables(h, self.entity_shape)
        tables, relation_shape = _flatten_tables(r, self.relation_shape)
        tails, tail_shape = _flatten_tables(t, self.entity_shape)
        relations, indices = self.prepare_relations(tables), torch.arange(len(tables[0]), device=heads[0].device)
        if len(head_shape) == 2 and head_shape[0] == 1 and relation_shape == tail_shape == (len(indices), 1):
            return self.score_heads(heads, relations, indices, tails)
        if relation_shape == (1, len(indices)) and head_shape == tail_shape == (len(heads[0]), 1):
            return self.score_relations(heads, relations, len(indices), self.encode_candidates(tails))
        head_rows = torch.arange(len(heads[0]), device=indices.device).view(head_shape)
        head_rows, indices = torch.broadcast_tensors(head_rows, indices.view(relation_shape))
        queries = self.encode_queries([x[head_rows.flatten()] for x in heads], relations, indices.flatten()).queries
        return self.score_pairs(queries.reshape(indices.shape), self.encode_candidates(tails).reshape(tail_shape))


def _flatten_tables(representations: Any, shapes: Sequence[str]) -> tuple[Tables, torch.Size]:
    """Flatten the batch axes of each tensor, (*batch, ...) -> (n, ...), and also return the batch shape."""
    tensors = upgrade_to_sequence(representations)
    batch_shape = tensors[0].shape[: tensors[0].ndim - len(shapes[0])]
    return [x.reshape((batch_shape.numel(), *x.shape[len(batch_shape) :])) for x in tensors], batch_shape
