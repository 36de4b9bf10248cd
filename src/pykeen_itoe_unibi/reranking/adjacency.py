"""Adjacency lists, and the bounded enumeration of walks and paths.

A path's *type* is its sequence of directions, encoded as the digits of one integer. The paths of an entity pair are
the walks from its entity of lower degree that one more edge connects to the other, so they depend only on the pair and
the graph.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph import TripleIndex
from ..utils import HashIndex, expand_ranges, hash_keys, split_by_cost, take
from .budget import QUICK, Budget

MAX_PATH_LENGTH = 4
#: The parallel edges between two entities that may end a path.
_MAX_PARALLEL_EDGES = 32
#: Walks that are extended at a time. On a CPU they stay in the cache.
_CPU_WALKS, _GPU_WALKS = 2**18, 2**24


class Walks(NamedTuple):
    """Walks that repeat no entity. All fields but ``nodes`` have shape (num_walks,)."""

    #: The index of each walk's source.
    rows: Tensor
    types: Tensor
    #: The entity after each step, or -1 beyond the last, shape: (num_steps, num_walks).
    nodes: Tensor
    ends: Tensor
    lengths: Tensor
    #: The inverse product of the degrees of the visited entities.
    weights: Tensor


class Paths(NamedTuple):
    """Paths, each of which is one of the ``walks`` and a final edge. The tensors have shape (num_paths,)."""

    #: The index of each path's entity pair.
    rows: Tensor
    types: Tensor
    walk_indices: Tensor
    walks: Walks


class Adjacency:
    """A graph's edges, indexed by source, by query and by entity pair."""

    def __init__(self, index: TripleIndex, budget: Budget = QUICK) -> None:
        self.index, self.budget, self.num_entities = index, budget, index.num_entities
        #: The radix of path types. A type followed by a direction must fit into 63 bits.
        self.radix = index.num_directions + 1
        self.max_length = max(n for n in range(1, MAX_PATH_LENGTH + 1) if n == 1 or self.radix ** (n + 1) < 2**63)
        queries, sizes = (index.keys // self.num_entities).unique_consecutive(return_counts=True)
        self.queries, self.query_sizes, self.query_starts = HashIndex(queries), sizes.int(), sizes.cumsum(0) - sizes
        sources, directions = index.split_query_ids(queries.repeat_interleave(sizes))
        targets = index.keys % self.num_entities
        self.degrees = sources.bincount(minlength=self.num_entities)
        self.starts, self.answers = self.degrees.cumsum(0) - self.degrees, targets.int()
        # A budget truncates each adjacency list, so the informative edges come first: those of queries with few
        # answers. A hash breaks ties.
        priorities = sources << 32 | sizes.clamp_max(2**16 - 1).repeat_interleave(sizes) << 16
        order = priorities.bitwise_or_(hash_keys(index.keys, 16)).argsort(stable=True)
        del priorities
        self.targets, self.directions = take(self.answers, order), take(directions, order).int()
        pairs, order = sources.mul_(self.num_entities).add_(targets).sort(stable=True)
        pairs, sizes = pairs.unique_consecutive(return_counts=True)
        self.pairs, self.pair_directions = HashIndex(pairs), take(directions, order).int()
        self.pair_starts, self.pair_sizes = (sizes.cumsum(0) - sizes).int(), sizes.int()

    def find_answer_ranges(self, entities: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the start in ``answers`` and the number of each query's known answers. All shapes are (n,)."""
        rows, indices = self.queries.find(self.index.join_query_ids(entities, directions))
        starts = torch.zeros_like(entities).index_copy_(0, rows, take(self.query_starts, indices))
        return starts, torch.zeros_like(entities).index_copy_(0, rows, take(self.query_sizes, indices).long())

    def list_queries(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the entity, direction and answer count of each query with an answer, each of shape (num_queries,)."""
        return *self.index.split_query_ids(self.queries.keys), self.query_sizes

    def find_edges(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Find the edges of ``source * num_entities + target``: (n,) -> pair index and direction, each (num_edges,)."""
        rows, indices = self.pairs.find(pairs)
        sizes = take(self.pair_sizes, indices).clamp_max_(_MAX_PARALLEL_EDGES).long()
        matches, positions = expand_ranges(take(self.pair_starts, indices), sizes)
        return take(rows, matches), take(self.pair_directions, positions)

    def enumerate_walks(self, sources: Tensor, limits: Sequence[int]) -> Walks:
        """Enumerate walks breadth-first from ``sources``, of shape (n,), including the empty ones, grouped by source.

        :param limits: a source's maximum total number of walks after each step.
        """
        rows, zeros = torch.arange(len(sources), device=sources.device), torch.zeros_like(sources)
        frontier = Walks(rows, zeros, sources.new_full((len(limits), len(sources)), -1), sources, zeros, zeros + 1.0)
        levels, counts = [frontier], zeros
        for step, limit in enumerate(limits):
            sizes = _allocate_fairly(take(self.degrees, frontier.ends), frontier.rows, (limit - counts).clamp_min_(0))
            parents, positions = expand_ranges(take(self.starts, frontier.ends), sizes)
            ends = take(self.targets, positions).long()
            is_unvisited = ends != take(take(sources, frontier.rows), parents)
            for visited in frontier.nodes[:step]:
                is_unvisited &= ends != take(visited, parents)
            indices = is_unvisited.nonzero().squeeze(1)
            parents, positions, ends = take(parents, indices), take(positions, indices), take(ends, indices)
            nodes = ends.new_full((len(limits), len(ends)), -1)
            nodes[step] = ends
            for previous in range(step):
                nodes[previous] = take(frontier.nodes[previous], parents)
            types = take(frontier.types * self.radix + 1, parents).add_(take(self.directions, positions))
            weights = take(frontier.weights, parents).div_(take(self.degrees, ends))
            frontier = Walks(take(frontier.rows, parents), types, nodes, ends, torch.full_like(ends, step + 1), weights)
            levels.append(frontier)
            counts = counts + frontier.rows.bincount(minlength=len(sources))
        # Merge the levels, each of which is already sorted by source.
        offsets, destinations = (counts + 1).cumsum(0) - (counts + 1), []
        for level in levels:
            sizes = level.rows.bincount(minlength=len(sources))
            destinations.append(expand_ranges(offsets, sizes)[1])
            offsets = offsets + sizes
        order, fields = torch.cat(destinations), (torch.cat(field, dim=-1) for field in zip(*levels, strict=True))
        return Walks(*(torch.empty_like(x).scatter_(-1, order.expand_as(x), x) for x in fields))

    def orient_triples(self, triples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Orient triples from their entity of lower degree: (n, 3) -> source, direction and target, each (n,)."""
        h, r, t = triples.T.contiguous()
        head_degrees, tail_degrees = take(self.degrees, h), take(self.degrees, t)
        is_inverse = (tail_degrees < head_degrees) | ((tail_degrees == head_degrees) & (t < h))
        return torch.where(is_inverse, t, h), 2 * r + is_inverse, torch.where(is_inverse, h, t)

    def iter_paths(self, sources: Tensor, targets: Tensor) -> Iterator[tuple[slice, Paths]]:
        """Yield consecutive chunks of the pairs, both of shape (n,), with the paths from each source to its target."""
        distinct, source_indices = sources.unique(return_inverse=True)
        walks = self.enumerate_walks(distinct, self.budget.pair_walks[: self.max_length - 1])
        counts, is_loop = walks.rows.bincount(minlength=len(distinct)), sources == targets
        starts, sizes = take(counts.cumsum(0) - counts, source_indices), take(counts, source_indices)
        sizes.masked_fill_(is_loop, 1)  # the paths of a self-loop are its edges
        end_keys, type_prefixes = walks.ends * self.num_entities, walks.types * self.radix + 1
        for chunk in split_by_cost(sizes, _CPU_WALKS if sources.is_cpu else _GPU_WALKS):
            rows, walk_indices = expand_ranges(starts[chunk], sizes[chunk])
            ends = take(targets[chunk], rows)
            matches, directions = self.find_edges(take(end_keys, walk_indices).add_(ends))
            rows, walk_indices, ends = take(rows, matches), take(walk_indices, matches), take(ends, matches)
            is_simple = torch.ones_like(ends, dtype=torch.bool)
            for nodes in walks.nodes:
                is_simple &= take(nodes, walk_indices) != ends
            if is_loop[chunk].any():  # the index holds each self-loop in both directions
                is_simple &= ~(take(is_loop[chunk], rows) & (directions & 1 == 1))
            indices = is_simple.nonzero().squeeze(1)
            walk_indices = take(walk_indices, indices)
            types = take(type_prefixes, walk_indices).add_(take(directions, indices))
            yield chunk, Paths(take(rows, indices), types, walk_indices, walks)

    def decode_type(self, path_type: int) -> list[int]:
        """Return the directions of a path type."""
        return self.decode_type(path_type // self.radix) + [path_type % self.radix - 1] if path_type else []

    def reverse_types(self, types: Tensor) -> Tensor:
        """Return the types of the same paths when they are traversed backwards: (n,) -> (n,)."""
        result = torch.zeros_like(types)
        for _ in range(self.max_length):
            result = torch.where(types > 0, result * self.radix + ((types % self.radix - 1) ^ 1) + 1, result)
            types = types // self.radix
        return result


def _allocate_fairly(demands: Tensor, rows: Tensor, budgets: Tensor) -> Tensor:
    """Divide each row's budget among its entries by approximate max-min fairness: (n,), (n,), (num_rows,) -> (n,)."""
    allocations = torch.zeros_like(demands)
    for _ in range(3):
        remaining = budgets.scatter_add(0, rows, -allocations)
        unsaturated_counts = torch.zeros_like(budgets).scatter_add_(0, rows, (allocations < demands).long())
        allocations = torch.minimum(demands, allocations + take(remaining // unsaturated_counts.clamp_min_(1), rows))
    return allocations
