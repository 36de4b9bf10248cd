"""Features of the paths between a triple's entities, and of the rules that those paths instantiate."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd
import torch
from torch import Tensor

from ...graph import DisplayNames, to_triples
from ...scoring import CandidateFilter
from ...utils import HashIndex, expand_ranges, take
from ..adjacency import MAX_PATH_LENGTH, Paths
from ..rules import Rules, format_rule, reverse_rules
from .base import ExplanationRequest, FeatureContext, FeatureExtractor, Reason, TripleBatch

#: A query entity's maximum total number of walks after each step, when candidates are proposed.
_PROPOSAL_WALKS = (64, 128, 256)
#: The minimum sum of a rule's two confidences for which its walks are proposed.
_MIN_PROPOSAL_CONFIDENCE = 0.005
_MAX_REASONS_PER_RULE = 3


class PathFeatures(FeatureExtractor):
    """For each path length: the best rule confidences, their noisy-or, and the number and weight of the paths."""

    name, order, proposal_fraction = "paths", 2, 0.4

    def __init__(self, context: FeatureContext, state: dict[str, Tensor]) -> None:
        super().__init__(context, state)
        self.rules, device = Rules(**state), self.adjacency.degrees.device
        keys = self.rules.keys.to(device)
        keys, indices = torch.cat([keys, reverse_rules(self.adjacency, keys)]).unique(return_inverse=True)
        #: Each rule's confidence as mined from the path's source and from its target, shape: (2, num_keys).
        self.confidences = torch.zeros(2, len(keys), device=device)
        self.confidences.scatter_(1, indices.view(2, -1), self.rules.confidences.to(device).expand(2, -1))
        self.rule_index = HashIndex(keys)

    @classmethod
    def fit(cls, context: FeatureContext) -> dict[str, Tensor]:
        return Rules.mine(context.adjacency)._asdict()

    @classmethod
    def update(cls, context: FeatureContext, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return cls.fit(context)

    def _find_confidences(self, types: Tensor, directions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the indices of the paths that match a rule, and its two confidences: (n,), (n,) -> three of (m,)."""
        matches, indices = self.rule_index.find(types * self.adjacency.radix + directions)
        return matches, take(self.confidences[0], indices), take(self.confidences[1], indices)

    def compute(self, batch: TripleBatch) -> Tensor:
        sources, directions, targets = self.adjacency.orient_triples(batch.triples)
        chunks = self.adjacency.iter_paths(sources, targets)
        return torch.cat([self.aggregate_paths(paths, directions[chunk]) for chunk, paths in chunks], 1)

    def aggregate_paths(self, paths: Paths, directions: Tensor) -> Tensor:
        """Return the features of oriented triples with ``directions``: (n,) -> (6 * MAX_PATH_LENGTH, n)."""
        n, path_directions = len(directions), take(directions, paths.rows)
        cells = take(paths.walks.lengths * n, paths.walk_indices).add_(paths.rows)
        is_other = (paths.types != path_directions + 1).float()  # a triple is not a path for itself
        weights = take(paths.walks.weights, paths.walk_indices).mul_(is_other)
        matches, forward, backward = self._find_confidences(paths.types, path_directions)
        matched_cells, mean = take(cells, matches), (forward + backward) / 2
        totals = weights.new_zeros(6, MAX_PATH_LENGTH * n)
        totals[0].scatter_reduce_(0, matched_cells, forward, "amax")
        totals[1].scatter_reduce_(0, matched_cells, backward, "amax")
        totals[2].scatter_add_(0, matched_cells, take(weights, matches).mul_(mean).mul_(1e4))
        totals[3].scatter_add_(0, matched_cells, mean.neg_().log1p_().mul_(-100))
        totals[4].scatter_add_(0, cells, weights.mul_(1e2))
        totals[5].scatter_add_(0, cells, is_other)
        forward, backward, is_inverse = *totals[:2].view(2, MAX_PATH_LENGTH, n), directions & 1 == 1
        maxima = torch.cat([torch.where(is_inverse, backward, forward), torch.where(is_inverse, forward, backward)])
        return torch.cat([maxima.sqrt_(), totals[2:].log1p_().view(-1, n)])

    def propose(self, entities: Tensor, directions: Tensor, count: int, candidate_filter: CandidateFilter) -> Tensor:
        """Propose the ends of each query's walks with the most confident rules."""
        walks = self.adjacency.enumerate_walks(entities, _PROPOSAL_WALKS[: self.adjacency.max_length])
        matches, forward, backward = self._find_confidences(walks.types, take(directions, walks.rows))
        rows, ends, confidences = take(walks.rows, matches), take(walks.ends, matches), forward + backward
        kept = (confidences >= _MIN_PROPOSAL_CONFIDENCE).nonzero().flatten()
        kept = kept[candidate_filter.is_eligible(entities[rows[kept]], directions[rows[kept]], ends[kept])]
        rows, ends, confidences = (take(x, kept) for x in (rows, ends, confidences))
        sizes = rows.bincount(minlength=len(entities))
        columns = expand_ranges(torch.zeros_like(sizes), sizes)[1]
        keys, candidates = sizes.new_full((2, len(sizes), max(int(sizes.max()), count)), -1)
        # Integer keys that include the column, so that ties break identically in every batch.
        keys[rows, columns], candidates[rows, columns] = (confidences * 2**12).long() * 2**10 + 1023 - columns, ends
        return candidates.gather(1, keys.topk(count, sorted=False).indices)

    def explain(self, request: ExplanationRequest) -> Iterator[Reason]:
        """Yield paths by how much each raises the logit if it is the only one."""
        adjacency, rules, counts = self.adjacency, self.rules, Counter[int]()
        source, direction, target = adjacency.orient_triples(request.batch.triples)
        ((_, paths),) = adjacency.iter_paths(source, target)
        separate_paths = paths._replace(rows=torch.arange(len(paths.rows)).to(source))
        logits = request.compute_logits(self.aggregate_paths(separate_paths, direction.expand(len(paths.rows) + 1)))
        weights, order = (logits[:-1] - logits[-1]).sort(descending=True, stable=True)  # the last has no path
        for weight, row in zip(weights.tolist(), order[weights >= self.min_reason_weight].tolist(), strict=False):
            key = (paths.types[row, None] * adjacency.radix + direction).cpu()
            keys = torch.cat([key, reverse_rules(adjacency, key)])
            starts, stops = torch.searchsorted(rules.keys, torch.stack([keys, keys + 1]))
            indices = starts[stops > starts]
            counts[int(key)] += 1
            if len(indices) and counts[int(key)] <= _MAX_REASONS_PER_RULE:
                best, steps = indices[rules.confidences[indices].argmax()], adjacency.decode_type(int(paths.types[row]))
                nodes = torch.cat([source, paths.walks.nodes[: len(steps) - 1, paths.walk_indices[row]], target]).cpu()
                triples = to_triples(nodes[:-1], torch.tensor(steps), nodes[1:])
                held, tried = int(rules.held[best]), int(rules.tried[best])
                text = format_rule(adjacency, self.graph, int(key), request.names)
                text += f": held in {held:,} of {tried:,} cases"
                yield Reason("path", triples.flip(0) if direction & 1 else triples, text, held, tried, weight)

    def list_rules(self, relation: int | None, names: DisplayNames) -> pd.DataFrame:
        """Return the rules that conclude ``relation``, or all, the most confident first."""
        adjacency, rules, directions = self.adjacency, self.rules, self.rules.keys % self.adjacency.radix
        keys = torch.where(directions & 1 == 1, reverse_rules(adjacency, rules.keys), rules.keys)
        table = pd.DataFrame({"key": keys, "held": rules.held, "tried": rules.tried, "confidence": rules.confidences})
        table = table if relation is None else table[(directions >> 1 == relation).numpy()]
        # A rule is mined from both of its ends. Keep the more confident count, as an explanation does.
        table = table.sort_values("confidence", ascending=False, kind="stable").drop_duplicates("key")
        return table.reset_index(drop=True).assign(
            relation=self.graph.relations.labels[table.key.to_numpy() % adjacency.radix >> 1],
            rule=[format_rule(adjacency, self.graph, key, names) for key in table.key],
            length=[len(adjacency.decode_type(key // adjacency.radix)) for key in table.key],
        )
