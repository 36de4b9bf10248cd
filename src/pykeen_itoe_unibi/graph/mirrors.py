"""Mirrored relations (symmetric, inverse or duplicate), which leak test triples into training."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from .index import CHUNK_SIZE, require_indexable

#: The fraction of the smaller relation's triples, beyond chance, that must co-occur with the other relation. A random
#: split leaves 0.8 of a perfect mirror.
_MIN_SMALLER_OVERLAP = 0.75
#: The same for the larger relation. It admits a partially stored inverse, but not a rare special case.
_MIN_LARGER_OVERLAP = 1 / 3
#: With fewer co-occurrences than this, all triples must co-occur, and there must be at least two.
_MIN_SUPPORT = 8
#: Relations whose co-occurrences are counted at a time. In a dense graph, every pair of relations co-occurs.
_RELATION_BLOCK_SIZE = 128


@dataclass
class Mirrors:
    """The pairs of mirrored relations in a graph."""

    #: Rows (r, s, is_inverse) with r <= s: (h, r, t) co-occurs with (t, s, h) or with (h, s, t). Shape: (num_pairs, 3).
    pairs: Tensor
    num_entities: int
    num_relations: int

    @cached_property
    def _components(self) -> Tensor:
        """The equivalence class of each direction under the transitive closure of the pairs: (num_directions,)."""
        r, s, is_inverse = self.pairs.numpy().T
        edges = np.r_[2 * r, 2 * r + 1], np.r_[2 * s + is_inverse, 2 * s + 1 - is_inverse]
        graph = sparse.coo_array((np.ones(len(edges[0])), edges), shape=(2 * self.num_relations,) * 2)
        return torch.from_numpy(connected_components(graph.tocsr(), directed=False)[1]).long()

    def compute_group_keys(self, triples: Tensor) -> Tensor:
        """Return a key that each triple shares with its mirrors only, present or not: (n, 3) -> (n,)."""
        components = self._components.to(triples.device)
        keys = torch.empty(len(triples), dtype=torch.long, device=triples.device)
        for chunk, out in zip(triples.split(CHUNK_SIZE), keys.split(CHUNK_SIZE), strict=True):
            h, r, t = chunk.long().unbind(1)
            forward_keys = (h * len(components) + components[2 * r]) * self.num_entities + t
            torch.minimum(forward_keys, (t * len(components) + components[2 * r + 1]) * self.num_entities + h, out=out)
        return keys


def find_mirrors(parts: Iterable[Tensor], num_entities: int | None = None, num_relations: int | None = None) -> Mirrors:
    """Detect mirrored relations in tensors of triples, each of shape (n, 3). The counts default to the largest ids."""
    arrays = [part.cpu().numpy() for part in parts]
    num_entities = num_entities or 1 + max(int(array[:, ::2].max(initial=0)) for array in arrays)
    num_relations = num_relations or 1 + max(int(array[:, 1].max(initial=0)) for array in arrays)
    require_indexable(num_entities, num_relations)
    incidence, sizes = _build_incidence_matrix(arrays, num_entities, num_relations)
    transposed, pairs = incidence.T.tocsr(), []
    for start in range(0, num_relations, _RELATION_BLOCK_SIZE):
        counts = (transposed[2 * start : 2 * min(start + _RELATION_BLOCK_SIZE, num_relations)] @ incidence).tocoo()
        # Merge the two orientations, which differ only in the entity that has the lower id.
        counts = sparse.csr_array((counts.data, (counts.row // 2, counts.col ^ (counts.row % 2))), counts.shape).tocoo()
        r, s, is_inverse, support = counts.row + start, counts.col // 2, counts.col % 2, counts.data
        smaller, larger = np.minimum(sizes[r], sizes[s]), np.maximum(sizes[r], sizes[s])
        chance = larger / max(num_entities * (num_entities - 1), 1)
        is_mirror = support > smaller * (chance + _MIN_SMALLER_OVERLAP * (1 - chance))
        is_mirror &= support >= _MIN_LARGER_OVERLAP * larger
        is_mirror &= (support >= _MIN_SUPPORT) | ((support == larger) & (support > 1))
        pairs.append(np.stack([r, s, is_inverse], 1)[is_mirror & (r < s + is_inverse)])
    return Mirrors(torch.from_numpy(np.concatenate(pairs)).long(), num_entities, num_relations)


def _build_incidence_matrix(
    arrays: list[np.ndarray], num_entities: int, num_relations: int
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return which directions connect each entity pair that has several, and each relation's number of triples.

    The shapes are (num_pairs, num_directions) and (num_relations,). Self-loops, being their own inverse, are ignored.
    """
    keys, size, num_directions = np.empty(sum(map(len, arrays)), dtype=np.int64), 0, 2 * num_relations
    for chunk in (array[i : i + CHUNK_SIZE] for array in arrays for i in range(0, len(array), CHUNK_SIZE)):
        h, r, t = chunk.astype(np.int64).T
        new_keys = ((np.minimum(h, t) * num_entities + np.maximum(h, t)) * num_directions + 2 * r + (h > t))[h != t]
        keys[size : size + len(new_keys)] = new_keys
        size += len(new_keys)
    keys = keys[:size]
    keys.sort()
    is_distinct = _find_run_starts(keys)[:-1]
    directions = np.remainder(keys, num_directions, out=np.empty(size, dtype=np.int32), casting="unsafe")
    keys //= num_directions
    starts_pair = _find_run_starts(keys)
    del keys
    sizes = np.bincount(directions[is_distinct], minlength=num_directions).reshape(-1, 2).sum(1)
    is_shared = is_distinct & ~(starts_pair[:-1] & starts_pair[1:])
    columns = directions[is_shared]
    indptr = np.flatnonzero(np.append(starts_pair[:-1][is_shared], True)).astype(np.int32 if size < 2**31 else np.int64)
    return sparse.csr_array((np.ones_like(columns), columns, indptr), (len(indptr) - 1, num_directions)), sizes


def _find_run_starts(values: np.ndarray) -> np.ndarray:
    """Mark the start of each run of equal values, and the end of the array: (n,) -> (n + 1,)."""
    is_start = np.ones(len(values) + 1, dtype=bool)
    is_start[1:-1] = values[1:] != values[:-1]
    return is_start


def compute_leakage(training: Tensor, test: Tensor, mirrors: Mirrors | None = None) -> float:
    """Return the fraction of the test triples that repeat or mirror a training triple. Both have shape (n, 3)."""
    if not len(test):
        return 0.0
    mirrors = mirrors or find_mirrors([training, test])
    keys, counts = mirrors.compute_group_keys(test.cpu()).unique(return_counts=True)
    is_leaked = torch.zeros(len(keys), dtype=torch.bool)
    for training_keys in map(mirrors.compute_group_keys, training.cpu().split(CHUNK_SIZE)):
        indices = torch.searchsorted(keys, training_keys).clamp_max_(len(keys) - 1)
        is_leaked[indices[keys[indices] == training_keys]] = True
    return int(counts[is_leaked].sum()) / len(test)
