"""Triples as one sorted array of keys, in which the answers to each query are contiguous.

A *query* is an entity and a *direction*: 2r asks for the tails of relation r and 2r + 1 for its heads, which is how
PyKEEN numbers inverse relations.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..utils import expand_ranges

#: Rows that are processed at a time, which bounds the size of temporary arrays.
CHUNK_SIZE = 2**20


def to_queries(triples: Tensor, predict_heads: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Convert triples of shape (n, 3) to query entities, directions and answers, each of shape (n,)."""
    h, r, t = triples.unbind(1)
    return (t, 2 * r + 1, h) if predict_heads else (h, 2 * r, t)


def to_bidirectional_queries(triples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As :func:`to_queries`, for the head queries followed by the tail queries: each of shape (2n,)."""
    h, r, t = triples.unbind(1)
    return torch.cat([t, h]), torch.cat([2 * r + 1, 2 * r]), torch.cat([h, t])


def to_triples(entities: Tensor, directions: Tensor, answers: Tensor) -> Tensor:
    """Convert queries and answers, whose shapes broadcast to (...), to triples of shape (..., 3)."""
    is_inverse = directions & 1 == 1
    h, t = torch.where(is_inverse, answers, entities), torch.where(is_inverse, entities, answers)
    return torch.stack([h, (directions >> 1).expand_as(h), t], dim=-1)


def require_indexable(num_entities: int, num_relations: int) -> None:
    """Raise an error unless every triple has a 64-bit key."""
    if 2 * num_relations * num_entities**2 >= 2**63:
        raise ValueError(f"{num_entities:,} entities and {num_relations:,} relations are too many to index.")


@dataclass(eq=False)
class TripleIndex:
    """Distinct triples in both directions, (h, 2r, t) and (t, 2r + 1, h)."""

    #: ``query id * num_entities + answer`` in ascending order, shape: (num_keys,).
    keys: Tensor
    num_entities: int
    #: Twice the number of relations.
    num_directions: int

    @classmethod
    def build(cls, parts: Iterable[Tensor], num_entities: int, num_relations: int, only: Tensor | None = None) -> Self:
        """Index tensors of triples, each of shape (n, 3).

        :param only: the entities whose queries are indexed, shape: (m,). By default all.
        """
        require_indexable(num_entities, num_relations)
        arrays = [part.cpu().numpy() for part in parts]
        index = cls(torch.empty(2 * sum(map(len, arrays)), dtype=torch.long), num_entities, 2 * num_relations)
        keys, size = index.keys.numpy(), 0
        is_indexed = None if only is None else np.bincount(only.cpu().numpy(), minlength=num_entities) > 0
        for chunk in (array[i : i + CHUNK_SIZE] for array in arrays for i in range(0, len(array), CHUNK_SIZE)):
            h, r, t = chunk.astype(np.int64).T
            if chunk.min() < 0 or max(h.max(), t.max()) >= num_entities or r.max() >= num_relations:
                raise ValueError(f"A triple has an id beyond {num_entities} entities and {num_relations} relations.")
            for source, direction, target in ((h, 2 * r, t), (t, 2 * r + 1, h)):
                new_keys = (source * index.num_directions + direction) * num_entities + target
                new_keys = new_keys if is_indexed is None else new_keys[is_indexed[source]]
                keys[size : size + len(new_keys)] = new_keys
                size += len(new_keys)
        keys = keys[:size]
        keys.sort()
        is_first, size = np.append(True, keys[1:] != keys[:-1]), 0
        for start in range(0, len(keys), CHUNK_SIZE):  # deduplicate in place
            distinct = keys[start : start + CHUNK_SIZE][is_first[start : start + CHUNK_SIZE]]
            keys[size : size + len(distinct)] = distinct
            size += len(distinct)
        return replace(index, keys=index.keys[:size])

    def to(self, device: torch.device) -> Self:
        return replace(self, keys=self.keys.to(device))

    def join_query_ids(self, entities: Tensor, directions: Tensor) -> Tensor:
        """Return one id for each query: (n,), (n,) -> (n,)."""
        return entities * self.num_directions + directions

    def split_query_ids(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return entities and directions: (n,) -> (n,), (n,)."""
        return ids // self.num_directions, ids % self.num_directions

    def list_queries(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the entity, direction and answer count of each distinct query, each of shape (num_queries,)."""
        ids, counts = (self.keys // self.num_entities).unique_consecutive(return_counts=True)
        return *self.split_query_ids(ids), counts

    def _find_ranges(self, entities: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the start and the size of each query's range of keys. All shapes are (n,)."""
        first_keys = self.join_query_ids(entities, directions).to(self.keys.device) * self.num_entities
        starts = torch.searchsorted(self.keys, first_keys)
        return starts, torch.searchsorted(self.keys, first_keys + self.num_entities) - starts

    def count_answers(self, entities: Tensor, directions: Tensor) -> Tensor:
        """Return each query's number of answers: (n,), (n,) -> (n,)."""
        return self._find_ranges(entities, directions)[1].to(entities.device)

    def find_answers(self, entities: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the query index and the entity of each answer: (n,), (n,) -> (num_answers,), (num_answers,)."""
        rows, positions = expand_ranges(*self._find_ranges(entities, directions))
        return rows, self.keys[positions] % self.num_entities

    def find_competing_triples(self, triples: Tensor) -> Tensor:
        """Return the indexed triples that share a head or tail query with ``triples``: (n, 3) -> (m, 3)."""
        query_ids = self.join_query_ids(*to_bidirectional_queries(triples)[:2]).unique()
        entities, directions = self.split_query_ids(query_ids)
        rows, answers = self.find_answers(entities, directions)
        return to_triples(entities[rows], directions[rows], answers)

    def contains(self, triples: Tensor) -> Tensor:
        """Whether each triple is in the index: (..., 3) -> (...)."""
        if not len(self.keys):
            return torch.zeros_like(triples[..., 0], dtype=torch.bool)
        h, r, t = triples.to(self.keys.device).unbind(-1)
        keys = self.join_query_ids(h, 2 * r) * self.num_entities + t
        nearest = self.keys[torch.searchsorted(self.keys, keys).clamp_max_(len(self.keys) - 1)]
        return (nearest == keys).to(triples.device)
