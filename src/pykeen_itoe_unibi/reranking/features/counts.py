"""Degree and cardinality features."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from ...utils import take
from .base import FeatureContext, FeatureExtractor, TripleBatch

#: An entity's *profile* is its log answer counts in the most frequent directions, reduced by PCA.
_NUM_PROFILE_DIRECTIONS, _PROFILE_DIM = 256, 16


class CountFeatures(FeatureExtractor):
    """Both entities' degrees, answer counts and profiles, and the relation's size and cardinality."""

    name, order, is_cheap = "counts", 1, True

    def __init__(self, context: FeatureContext, state: dict[str, Tensor]) -> None:
        super().__init__(context, state)
        entities, directions, sizes = self.adjacency.list_queries()
        self.basis, num_entities = state["basis"].to(entities.device), self.adjacency.num_entities
        starts = torch.searchsorted(entities, torch.arange(num_entities, device=entities.device))
        #: Shape: (num_entities, profile dim).
        self.profiles = embedding_bag(directions, self.basis, starts, mode="sum", per_sample_weights=sizes.log1p())
        triples, queries, singletons = (
            directions.bincount(x.float(), len(self.basis)).view(-1, 2).T for x in (sizes, sizes > 0, sizes == 1)
        )
        mean_sizes, singleton_rates = (triples + 1) / (queries + 1), (singletons + 0.5) / (triples + 1)
        log_coverage = (queries / num_entities + 1e-6).log()
        #: Shape: (7, num_relations).
        self.relation_features = torch.cat([triples[:1].log1p(), mean_sizes.log(), singleton_rates, log_coverage])

    @classmethod
    def fit(cls, context: FeatureContext) -> dict[str, Tensor]:
        """Return the principal axes of the profiles as ``basis``, of shape (num_directions, profile dim)."""
        (entities, directions, sizes), index = context.adjacency.list_queries(), context.adjacency.index
        count, stride = index.num_directions, index.num_entities // 2**15 + 1
        frequent = directions.bincount(minlength=count).argsort(descending=True, stable=True)[:_NUM_PROFILE_DIRECTIONS]
        columns = directions.new_full((count,), len(frequent))  # the other directions share a last, unused column
        columns[frequent] = torch.arange(len(frequent)).to(frequent)
        sample = sizes.new_zeros(index.num_entities // stride + 1, len(frequent) + 1).float()
        is_sampled = entities % stride == 0
        sample[entities[is_sampled] // stride, columns[directions[is_sampled]]] = sizes[is_sampled].log1p()
        axes = torch.linalg.eigh(sample[:, :-1].T.cov(correction=0).cpu().double()).eigenvectors[:, -_PROFILE_DIM:]
        return {"basis": torch.zeros(count, axes.shape[1]).index_copy_(0, frequent.cpu(), axes.float())}

    @classmethod
    def update(cls, context: FeatureContext, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"basis": pad(state["basis"], (0, 0, 0, context.adjacency.index.num_directions - len(state["basis"])))}

    def compute(self, batch: TripleBatch) -> Tensor:
        adjacency, entities, directions, n = self.adjacency, batch.entities, batch.directions, len(batch.triples)
        inverse_counts, is_loop = adjacency.find_answer_ranges(entities, directions ^ 1)[1], entities == batch.answers
        counts = torch.stack([take(adjacency.degrees, entities), batch.answer_counts, inverse_counts])
        profiles = take(self.profiles, entities)
        # Leave a known triple out of its own features. The pair index rules out most triples cheaply.
        connected = adjacency.pairs.find(entities[n:] * adjacency.num_entities + batch.answers[n:])[0]
        known = connected[adjacency.index.contains(batch.triples[connected])]
        known = torch.cat([known, known + n])
        for side, rows in enumerate((known, known[is_loop[known]])):
            change = (counts[1 + side, rows] / (counts[1 + side, rows] + 1)).log()
            profiles[rows] += change[:, None] * self.basis[directions[rows] ^ side]
            counts[0, rows] -= 1
            counts[1 + side, rows] -= 1
        counts, relations = counts.view(6, n).float(), self.relation_features.index_select(1, batch.triples[:, 1])
        return torch.cat([counts.log1p(), counts[:4] == 0, is_loop[None, :n], relations, *profiles.T.split(n, 1)])
