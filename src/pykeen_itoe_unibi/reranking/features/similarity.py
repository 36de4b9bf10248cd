"""Cosine similarities between a triple's entities, and between each of them and its query's known answers."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from ...graph import to_triples
from ...utils import compute_paired_products, expand_ranges, split_by_cost, take
from .base import ExplanationRequest, FeatureContext, FeatureExtractor, Reason, TripleBatch

#: The further rounds of neighbor aggregation before each table after the first two.
_AGGREGATION_ROUNDS = (1, 4)


class SimilarityFeatures(FeatureExtractor):
    """Similarities of PCA-reduced embeddings, and of their aggregates over increasingly large neighborhoods."""

    name, order = "similarity", 3

    def __init__(self, context: FeatureContext, state: dict[str, Tensor]) -> None:
        super().__init__(context, state)
        neighbors, starts = self.adjacency.answers, self.adjacency.starts.int()
        weights, basis = take(self.adjacency.degrees.float().rsqrt(), neighbors), state["basis"].to(neighbors.device)

        def sum_neighbors(vectors: Tensor) -> Tensor:
            return embedding_bag(neighbors, vectors, starts, mode="sum", per_sample_weights=weights)

        reduced = normalize(context.entity_vectors.float() @ basis[:-1] - basis[-1])
        #: Unit vectors, each table of shape (num_entities, reduced dim).
        self.tables = [reduced, aggregated := normalize(sum_neighbors(reduced))]
        for num_rounds in _AGGREGATION_ROUNDS:
            for _ in range(num_rounds):
                aggregated = normalize(sum_neighbors(aggregated).add_(aggregated))
            self.tables.append(aggregated)

    @classmethod
    def fit(cls, context: FeatureContext) -> dict[str, Tensor]:
        """Return the embeddings' principal axes and projected mean as ``basis``, of shape (dim + 1, reduced dim)."""
        vectors, adjacency = context.entity_vectors, context.adjacency
        max_dim = adjacency.budget.max_similarity_cost * len(vectors) // max(len(adjacency.answers), 1)
        dim, sample = max(min(max_dim, 2**24 // len(vectors)), 16), vectors[:: len(vectors) // 2**16 + 1].float()
        centered = sample - sample.mean(0)
        axes = torch.linalg.eigh((centered.T @ centered).cpu().double()).eigenvectors[:, -dim:].to(sample)
        return {"basis": torch.cat([axes, sample.mean(0, keepdim=True) @ axes]).cpu()}

    def _pair_with_known_answers(self, batch: TripleBatch, chunk: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Return each comparison's query index in ``chunk``, candidate and known answer, each of shape (m,)."""
        sizes = batch.answer_counts[chunk].clamp_max(self.adjacency.budget.max_compared_answers)
        rows, positions = expand_ranges(batch.answer_starts[chunk], sizes)
        return rows, take(batch.answers[chunk], rows), take(self.adjacency.answers, positions).long()

    def compute(self, batch: TripleBatch) -> Tensor:
        n, costs = len(batch.triples), batch.answer_counts.clamp_max(self.adjacency.budget.max_compared_answers)
        statistics = self.tables[0].new_zeros(2, 2, 2 * n)  # (table, maximum or soft count, query)
        for chunk in split_by_cost(costs, 2**18 if costs.is_cpu else 2**24):
            rows, candidates, known = self._pair_with_known_answers(batch, chunk)
            for (maxima, soft_counts), table in zip(statistics[..., chunk], self.tables[::2], strict=True):
                cosines = compute_paired_products(table, table, candidates, known).mul_(candidates != known)
                maxima.scatter_reduce_(0, rows, cosines, "amax")
                soft_counts.scatter_add_(0, rows, cosines.mul_(14).exp2_().sub_(1).clamp_min_(0))
        statistics[:, 1].log1p_()
        pairwise = [compute_paired_products(x, x, batch.entities[n:], batch.answers[n:]) for x in self.tables]
        return torch.cat([statistics.view(8, n), torch.stack(pairwise)])

    def explain(self, request: ExplanationRequest) -> Iterator[Reason]:
        """Yield the known triples that differ in one similar entity, on the sides whose answers raise the logit."""
        batch, ablations = request.batch, request.features.repeat(1, 3)
        ablations[0:8:2, 0] = ablations[1:8:2, 1] = 0  # without the head query's answers; without the tail query's
        logits = request.compute_logits(ablations)
        sides, candidates, known = self._pair_with_known_answers(batch, slice(None))
        weights, cosines = logits[-1] - logits[:-1], (self.tables[0][candidates] * self.tables[0][known]).sum(1)
        for i in cosines.argsort(descending=True, stable=True):
            if cosines[i] > 0 and candidates[i] != known[i] and weights[sides[i]] >= self.min_reason_weight:
                labels = self.graph.entities.labels[[int(candidates[i]), int(known[i])]]
                first, second = map(request.names.format_label, labels)
                triple = to_triples(batch.entities[sides[i]], batch.directions[sides[i]], known[i])
                text = f"{first} is like {second} (cosine {cosines[i]:.2f})"
                yield Reason("similar fact", triple[None], text, weight=float(weights[sides[i]]))
