"""A reranker's extractors together: the features of triples, and the shortlists of queries."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..graph import to_bidirectional_queries
from ..scoring import CandidateFilter, Scorer, TopK
from .features import FeatureContext, TripleBatch, find_extractors

#: The candidates of a query that are reranked.
SHORTLIST_SIZE = 80
#: The score that keeps a proposed candidate in the shortlist. It exceeds every embedding score.
_PROPOSAL_SCORE = 1e6
#: Shortlisted candidates that are processed at a time.
_CPU_CANDIDATES, _GPU_CANDIDATES = 2**16, 2**19


def get_chunk_size(candidates: Tensor) -> int:
    """Return how many queries to process at a time, for shortlists of shape (n, size)."""
    return (_CPU_CANDIDATES if candidates.is_cpu else _GPU_CANDIDATES) // max(candidates.shape[1], 16) + 1


class FeatureSet:
    def __init__(self, context: FeatureContext, states: Mapping[str, dict[str, Tensor]]) -> None:
        """:param states: the fitted state of each extractor by name, in the order of their features."""
        self.adjacency, classes = context.adjacency, find_extractors()
        self.extractors = {name: classes[name](context, state) for name, state in states.items()}
        self.proposers = [extractor for extractor in self.extractors.values() if extractor.proposal_fraction]

    def create_batch(self, scorer: Scorer, triples: Tensor) -> TripleBatch:
        """Prepare triples of shape (n, 3) for the extractors."""
        queries = to_bidirectional_queries(triples)
        return TripleBatch(scorer, triples, *queries, *self.adjacency.find_answer_ranges(*queries[:2]))

    def compute(self, scorer: Scorer, triples: Tensor) -> Tensor:
        """Return the features of all extractors: (n, 3) -> (num_features, n)."""
        batch = self.create_batch(scorer, triples)
        return torch.cat([extractor.compute(batch) for extractor in self.extractors.values()])

    def create_shortlist(
        self, entities: Tensor, directions: Tensor, top_k: TopK, candidate_filter: CandidateFilter
    ) -> TopK:
        """Replace the last of each query's best candidates by those that the extractors propose.

        :param entities: with ``directions``, the queries, shape: (n,).
        :param top_k: the embeddings' highest scores and their entities, each of shape (n, size).
        :return: scores in descending order, where -inf marks an empty position, and entities, each of shape (n, size).
        """
        (scores, candidates), size = top_k, top_k[1].shape[1]
        if not self.proposers or size >= self.adjacency.num_entities:
            return top_k
        chunks = list(zip(entities.split(rows := get_chunk_size(candidates)), directions.split(rows), strict=True))
        for proposer in self.proposers:
            count = int(proposer.proposal_fraction * min(size, SHORTLIST_SIZE))
            proposals = torch.cat([proposer.propose(x, y, count, candidate_filter) for x, y in chunks])
            scores = torch.cat([torch.where(proposals < 0, -torch.inf, _PROPOSAL_SCORE), scores], dim=1)
            candidates = torch.cat([proposals, candidates], dim=1)
        candidates, order = candidates.sort(stable=True)  # to keep the first occurrence of each
        scores = scores.gather(1, order)
        scores[:, 1:].masked_fill_(candidates[:, 1:] == candidates[:, :-1], -torch.inf)
        scores, columns = scores.topk(size)
        return TopK(scores, candidates.gather(1, columns).clamp_min_(0))

    def select_candidates(
        self, scorer: Scorer, entities: Tensor, directions: Tensor, size: int, candidate_filter: CandidateFilter
    ) -> TopK:
        """As :meth:`create_shortlist`, from the ``size`` best candidates of ``scorer``, or all that are allowed."""
        size = min(size, candidate_filter.count_allowed(scorer.num_entities))
        top_k = scorer.find_top_k(entities, directions, size, candidate_filter)
        return self.create_shortlist(entities, directions, top_k, candidate_filter)
