"""Mining of Horn rules "a path of this type implies an edge of this direction", with their support and confidence."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..graph import DisplayNames, Graph
from ..utils import HashIndex, expand_ranges, split_by_cost, take
from .adjacency import Adjacency, Walks

_SOURCE_BATCH_SIZE = 256
_MIN_SUPPORT = 2
#: The pseudo-count of failures that smooths a rule's confidence.
_PRIOR_FAILURES = 5


class Rules(NamedTuple):
    """Rules in ascending order of their keys. Each field has shape (num_rules,)."""

    #: ``path type * radix + direction``.
    keys: Tensor
    #: The body support: the pairs that such a path connects, and whose source has some edge of that direction.
    tried: Tensor
    #: The support: those of the pairs that have the edge.
    held: Tensor

    @property
    def confidences(self) -> Tensor:
        """Shape: (num_rules,)."""
        return self.held / (self.tried + _PRIOR_FAILURES)

    @classmethod
    def mine(cls, adjacency: Adjacency) -> Self:
        """Count rules on the walks of all entities, or of as many in a fixed random order as the budget allows."""
        (entities, directions, _), budget, radix = adjacency.list_queries(), adjacency.budget, adjacency.radix
        query_counts = entities.bincount(minlength=adjacency.num_entities)
        order = torch.randperm(len(query_counts), generator=torch.Generator().manual_seed(0)).to(entities.device)
        matched_keys, groundings, num_walks, num_trials = [], [], 0, 0
        for sources in order[query_counts[order] > 0].split(_SOURCE_BATCH_SIZE * (1 if entities.is_cpu else 8)):
            walks = adjacency.enumerate_walks(sources, budget.rule_walks[: adjacency.max_length])
            starts, types, ends, counts = _deduplicate_walks(walks, sources, adjacency.num_entities)
            matches, edges = adjacency.find_edges(starts * adjacency.num_entities + ends)
            types = take(types, matches)
            matched_keys.append((types * radix + edges)[types != edges + 1])  # an edge does not support itself
            groundings.append(counts)
            num_walks, num_trials = num_walks + len(walks.rows), num_trials + int(query_counts[counts[0]].sum())
            if num_walks > budget.max_mined_walks or num_trials > budget.max_mined_trials:
                break
        keys, held = torch.cat([entities[:0], *matched_keys]).unique(return_counts=True)
        keys, held = keys[held >= _MIN_SUPPORT], held[held >= _MIN_SUPPORT]
        rule_index, body_index, tried = HashIndex(keys), HashIndex((keys // radix).unique()), torch.zeros_like(held)
        query_starts = query_counts.cumsum(0) - query_counts
        for grounding in groundings:
            sources, types, counts = grounding[:, body_index.find(grounding[1])[0]]
            for chunk in split_by_cost(take(query_counts, sources), 2**20):
                rows, queries = expand_ranges(take(query_starts, sources[chunk]), take(query_counts, sources[chunk]))
                matches, rules = rule_index.find(take(types[chunk] * radix, rows).add_(take(directions, queries)))
                tried.scatter_add_(0, rules, take(counts[chunk], take(rows, matches)))
        return cls(keys.cpu(), tried.cpu(), held.cpu())


def reverse_rules(adjacency: Adjacency, keys: Tensor) -> Tensor:
    """Return the keys of the same rules when they are read from the path's other end: (n,) -> (n,)."""
    return adjacency.reverse_types(keys // adjacency.radix) * adjacency.radix + (keys % adjacency.radix ^ 1)


def format_rule(adjacency: Adjacency, graph: Graph, key: int, names: DisplayNames) -> str:
    """Return a rule as text, with a conclusion from X to Y."""
    if key % adjacency.radix & 1:
        key = int(reverse_rules(adjacency, torch.tensor([key])))
    directions = adjacency.decode_type(key // adjacency.radix)
    variables = ["X", *"ABC"[: len(directions) - 1], "Y"]

    def format_atom(source: str, direction: int, target: str) -> str:
        label = graph.relations.labels[direction >> 1]
        head, tail = (target, source) if direction & 1 else (source, target)
        return f"{head} {names.get_name(label) or label} {tail}"

    body = " and ".join(map(format_atom, variables, directions, variables[1:], strict=False))
    return f"If {body}, then {format_atom('X', key % adjacency.radix, 'Y')}"


def _deduplicate_walks(walks: Walks, sources: Tensor, num_entities: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the distinct (source, type, end) as three tensors of shape (n,), and their counts.

    The counts have shape (3, m): each distinct source and type, and its number of ends.
    """
    nonempty = walks.types.nonzero().squeeze(1)
    types, type_indices = take(walks.types, nonempty).unique(return_inverse=True)
    keys = (type_indices * len(sources) + take(walks.rows, nonempty)) * num_entities + take(walks.ends, nonempty)
    keys = keys.unique()
    groups, group_indices, sizes = (keys // num_entities).unique_consecutive(return_inverse=True, return_counts=True)
    counts = torch.stack([take(sources, groups % len(sources)), take(types, groups // len(sources)), sizes])
    return take(counts[0], group_indices), take(counts[1], group_indices), keys % num_entities, counts
