"""Leakage-aware validation and test splits."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .index import CHUNK_SIZE
from .mirrors import Mirrors, find_mirrors


def split_triples(triples: Tensor, num_splits: int, num_entities: int, mirrors: Mirrors | None = None) -> list[Tensor]:
    """Return the training triples, followed by ``num_splits`` deterministic random splits. All have shape (n, 3).

    A triple is assigned together with its mirrors. Every entity and relation keeps a training triple, so the splits of
    a sparse or tiny graph may be smaller, or empty.
    """
    if not num_splits:
        return [triples]
    array = triples.numpy()
    priorities = _draw_priorities(triples, mirrors or find_mirrors([triples], num_entities))
    is_eligible = np.ones(len(array), dtype=bool)
    for columns in ((0, 2), (1,)):  # the last triple of each entity and of each relation stays in training
        max_priorities = np.full(int(array.max()) + 1, -1, dtype=priorities.dtype)
        for column in columns:
            np.maximum.at(max_priorities, array[:, column], priorities)
        is_eligible &= ~pd.Series(priorities, copy=False).isin(max_priorities).to_numpy()
    max_size = min(max(len(array) // 10, 1), max(len(array) // 20, 1000), get_ranking_budget(num_entities))
    queue, splits, is_training = priorities[is_eligible], list[np.ndarray](), np.ones(len(array), dtype=bool)
    queue.sort()
    for remaining in range(num_splits, 0, -1):  # rounded up, so the first split gets an odd triple
        size = min(max_size, -(-len(queue) // remaining))
        splits.append(np.flatnonzero(is_eligible & is_training & (priorities <= (queue[size - 1] if size else -1))))
        is_training[splits[-1]] = False
        queue = queue[len(splits[-1]) :]
    del priorities, queue
    return [torch.from_numpy(array[is_training]), *(torch.from_numpy(array[rows]) for rows in splits)]


def _draw_priorities(triples: Tensor, mirrors: Mirrors) -> np.ndarray:
    """Return a pseudo-random non-negative integer that each triple shares with its mirrors only: (n, 3) -> (n,)."""
    if not len(mirrors.pairs):
        priorities = np.random.default_rng(0).permutation(len(triples))
        return priorities.astype(np.int32 if len(triples) < 2**31 else np.int64)
    keys = mirrors.compute_group_keys(triples)
    for chunk in keys.split(CHUNK_SIZE):  # hashing avoids sorting the groups
        chunk.numpy()[:] = pd.util.hash_array(chunk.numpy()) >> np.uint64(1)
    return keys.numpy()


def get_ranking_budget(num_entities: int) -> int:
    """Return the maximum number of held-out triples that are ranked against ``num_entities`` candidates."""
    return min(max(2 * 10**9 // num_entities, 1000), 20_000)
