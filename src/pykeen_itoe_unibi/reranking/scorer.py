"""The scorer that orders each query's shortlist by the reranker's logits."""

import torch
from torch import Tensor

from ..graph import Graph, to_triples
from ..scoring import MAX_BATCH_SCORES, CandidateFilter, Scorer, ScorerWrapper, TopK
from ..utils import expand_ranges, find_row_top_k
from .calibration import Calibrator
from .feature_set import SHORTLIST_SIZE
from .network import MAX_LOGIT
from .reranker import Reranker

#: Added to the embedding score of a known answer, which puts it above every logit.
_KNOWN_ANSWER_BONUS = 1000.0


class RerankingScorer(ScorerWrapper):
    """Known answers rank first, then the shortlist by its logits, then all others in the order of ``inner``.

    Evaluation and prediction share a query's shortlist, which excludes only training answers: a rank must not depend
    on what is filtered.
    """

    def __init__(
        self, inner: Scorer, reranker: Reranker, calibrator: Calibrator, graph: Graph, size: int = SHORTLIST_SIZE
    ) -> None:
        """:param size: the length of a shortlist."""
        super().__init__(inner)
        self.reranker, self.calibrator, self.graph, self.size = reranker, calibrator, graph, size
        self.training_filter = CandidateFilter(reranker.features.adjacency.index)
        # Large batches, since their queries share much of the work.
        self.batch_size = max(inner.batch_size, min(MAX_BATCH_SCORES // 4 // inner.num_entities, 1024))

    def score_answers(self, entities: Tensor, directions: Tensor, answers: Tensor) -> Tensor:
        return self.reranker.compute_logits(self.inner, to_triples(entities, directions, answers))

    @torch.no_grad()
    def score_all(self, entities: Tensor, directions: Tensor) -> Tensor:
        scores = self.inner.score_all(entities, directions)
        known = self.training_filter.find_excluded(entities, directions)
        known_scores = scores[known] + _KNOWN_ANSWER_BONUS
        top_k = TopK(*find_row_top_k(self.training_filter.mask_scores(scores, known), self.size))
        top_scores, answers = self.reranker.features.create_shortlist(entities, directions, top_k, self.training_filter)
        rows, columns = (top_scores > -torch.inf).nonzero().unbind(1)
        logits = self.score_answers(entities[rows], directions[rows], answers[rows, columns])
        scores.sub_(top_scores[:, -1:].nan_to_num(neginf=0)).sub_(MAX_LOGIT + 1)  # below every logit
        scores[rows, answers[rows, columns]], scores[known] = logits.to(scores.dtype), known_scores
        return scores

    @torch.no_grad()
    def find_top_k(self, entities: Tensor, directions: Tensor, k: int, candidate_filter: CandidateFilter) -> TopK:
        """As the base class, with calibrated log-odds as the scores."""
        unknown = CandidateFilter(candidate_filter.pinned or candidate_filter.excluded, candidate_filter.allowed)
        scores, answers = self._select_eligible(entities, directions, k, unknown)
        rows, columns = (scores > -torch.inf).nonzero().unbind(1)
        triples = to_triples(entities[rows], directions[rows], answers[rows, columns])
        logits = self.reranker.compute_logits(self.inner, triples)
        scores[rows, columns] = self.calibrator.compute_log_odds(self.graph, triples, logits).to(scores.dtype)
        if candidate_filter.pinned:
            known_scores, known = self._find_top_known(entities, directions, k, unknown)
            scores, answers = torch.cat([scores, known_scores], dim=1), torch.cat([answers, known], dim=1)
        scores, columns = scores.topk(k)
        return TopK(scores, answers.gather(1, columns))

    def _select_eligible(self, entities: Tensor, directions: Tensor, k: int, eligible: CandidateFilter) -> TopK:
        """Return the eligible part of each query's shortlist: scores and entities of shape (n, size).

        It is drawn from the eligible candidates only if the targets are restricted, or if fewer than k would remain.
        """
        select, is_trained = self.reranker.features.select_candidates, self.graph.trained_masks[0].to(self.device)
        is_restricted = eligible.allowed is not None and not eligible.allowed[is_trained].all()
        if is_restricted or not k < self.size < eligible.count_allowed(self.num_entities):
            return select(self.inner, entities, directions, max(self.size, k), eligible)
        scores, answers = select(self.inner, entities, directions, self.size, self.training_filter)
        scores.masked_fill_(~eligible.is_eligible(entities[:, None], directions[:, None], answers), -torch.inf)
        if (rows := (scores > -torch.inf).sum(1) < k).any():
            scores[rows], answers[rows] = select(self.inner, entities[rows], directions[rows], self.size, eligible)
        return TopK(scores, answers)

    def _find_top_known(self, entities: Tensor, directions: Tensor, k: int, unknown: CandidateFilter) -> TopK:
        """Return the best of the answers that ``unknown`` excludes: scores and entities of shape (n, k)."""
        rows, answers = unknown.find_excluded(entities, directions)
        scores, by_score = self.inner.score_answers(entities[rows], directions[rows], answers).sort(descending=True)
        rows, by_row = rows[by_score].sort(stable=True)
        sizes = rows.bincount(minlength=len(entities))
        cells = rows, expand_ranges(torch.zeros_like(sizes), sizes)[1].clamp_max_(k)  # column k collects the overflow
        top_scores, top_answers = scores.new_full((len(sizes), k + 1), -torch.inf), answers.new_zeros(len(sizes), k + 1)
        top_scores[cells], top_answers[cells] = scores[by_row] + _KNOWN_ANSWER_BONUS, answers[by_score[by_row]]
        return TopK(top_scores[:, :k], top_answers[:, :k])
