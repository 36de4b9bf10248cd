"""Gather operations: key lookup, range expansion, and inner products of selected row pairs."""

import torch
from torch import Tensor

#: The multiplier of Fibonacci hashing: 2^64 divided by the golden ratio, as a signed 64-bit integer.
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
_COLLISION = -1


def take(values: Tensor, rows: Tensor) -> Tensor:
    """Compute ``values[rows]``, several times faster than advanced indexing on a CPU.

    :param values: shape: (num_values, ...).
    :param rows: shape: (num_rows,), indices into ``values``.
    :return: shape: (num_rows, ...).
    """
    return values.index_select(0, rows)


def expand_ranges(starts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Expand the half-open ranges [start, start + size).

    :param starts: shape: (num_ranges,).
    :param sizes: shape: (num_ranges,).
    :return: the range index and the element index, each of shape (sizes.sum(),).
    """
    rows = torch.repeat_interleave(sizes)
    return rows, take(starts + sizes - sizes.cumsum(0), rows).add_(torch.arange(len(rows), device=rows.device))


def hash_keys(keys: Tensor, bits: int) -> Tensor:
    """Hash integer keys by Fibonacci hashing.

    :param keys: shape: (...), dtype: int64.
    :param bits: the number of bits of each hash.
    :return: shape: (...), values in [0, 2^bits).
    """
    return (keys * _HASH_MULTIPLIER).bitwise_right_shift_(64 - bits).bitwise_and_(2**bits - 1)


class HashIndex:
    """A hash table over sorted keys. Only keys whose slot has a collision fall back to binary search.

    :param keys: shape: (num_keys,), distinct and in ascending order.
    """

    def __init__(self, keys: Tensor) -> None:
        self.keys, self.bits = keys, min(len(keys).bit_length() + 3, 26)
        slots = hash_keys(keys, self.bits)
        entries = torch.arange(1, len(keys) + 1, dtype=torch.int, device=keys.device)
        #: shape: (2^bits,). Each entry is 0 for an empty slot, a key's index plus 1, or ``_COLLISION``.
        self.slots = entries.new_zeros(2**self.bits).index_copy_(0, slots, entries)
        self.slots[slots[self.slots[slots] != entries]] = _COLLISION

    def find(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Look up keys.

        :param queries: shape: (num_queries,), the keys to look up.
        :return: the index in ``queries`` and the index in ``keys`` of each match, each of shape (num_matches,).
        """
        entries = take(self.slots, hash_keys(queries, self.bits))
        rows = entries.nonzero().squeeze(1)
        queries, indices = take(queries, rows), take(entries, rows).long().sub_(1)
        collisions = (indices < 0).nonzero().squeeze(1)
        indices[collisions] = torch.searchsorted(self.keys, queries[collisions]).clamp_max_(len(self.keys) - 1)
        matches = (take(self.keys, indices) == queries).nonzero().squeeze(1)
        return take(rows, matches), take(indices, matches)


def compute_paired_products(left: Tensor, right: Tensor, left_rows: Tensor, right_rows: Tensor) -> Tensor:
    """Compute ``left[left_rows[i]] · right[right_rows[i]]`` for each i, without copying the rows.

    :param left: shape: (num_left, dim).
    :param right: shape: (num_right, dim).
    :param left_rows: shape: (num_pairs,).
    :param right_rows: shape: (num_pairs,).
    :return: shape: (num_pairs,).
    """
    if not len(left_rows):
        return left.new_empty(0)
    # The gradient of `embedding_bag` with respect to its per-sample weights computes this in one kernel on any device.
    return torch.ops.aten._embedding_bag_per_sample_weights_backward(
        left.contiguous(), right.contiguous(), right_rows.contiguous(), left_rows[:1], left_rows.contiguous(), 0
    )


def split_by_cost(costs: Tensor, max_cost: int) -> list[slice]:
    """Split rows into consecutive chunks of bounded cost.

    :param costs: shape: (num_rows,).
    :param max_cost: the bound on the total cost of a chunk, excluding its last row.
    :return: the slice of each chunk.
    """
    stops = ((costs.cumsum(0) - costs) // max_cost).unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]
