"""A snapshot of a model, on which all inference by label is built."""

import logging

import pandas as pd
import torch
from torch import Tensor

from ..graph import ROLES, to_queries
from ..models import GraphModel
from ..reranking import SHORTLIST_SIZE, RerankingScorer
from ..scoring import CandidateFilter, PyKEENScorer, Scorer, TopK, select_top_k

logger = logging.getLogger(__name__)

_CALIBRATION_HINT = "Fit them on held-out triples: `itoe-unibi calibrate DIR [FILE]`, or calibrate(model, validation)."


class InferenceContext:
    """A model's scorers, reranker and calibrator, for one inference state and one version of its weights."""

    def __init__(self, model: GraphModel) -> None:
        if not isinstance(model, GraphModel):
            raise ValueError(f"Only this package's models predict by label, not {type(model).__name__}.")
        scorer = model.create_scorer()
        #: The embeddings without reranking, and the scorer that orders the answers.
        self.base_scorer = scorer.inner if isinstance(scorer, RerankingScorer) else scorer
        self.scorer = PyKEENScorer(model) if model.has_custom_scores() else scorer
        self.is_reranking = isinstance(self.scorer, RerankingScorer)
        self.state, self.weights_version, self.device = model.state, model.get_weights_version(), model.device
        self.graph, self.reranker, self.calibrator = model.graph, model.get_reranker(), model.state.calibrator
        self.known_index, self._has_warned = model.graph.known_index.to(self.device), False

    def is_current(self, model: GraphModel) -> bool:
        """Whether the model is unchanged since this snapshot."""
        return self.state is model.state and self.weights_version == model.get_weights_version() and not model.training

    def create_probability_scorer(self, operation: str, size: int = SHORTLIST_SIZE) -> RerankingScorer:
        """Return a scorer whose top-k scores are log-odds. ``operation`` names the caller in the error message."""
        if self.reranker is None or self.calibrator is None:
            raise ValueError(f"{operation} needs probabilities, and this model has none. {_CALIBRATION_HINT}")
        return RerankingScorer(self.base_scorer, self.reranker, self.calibrator, self.graph, size)

    def select_answers(
        self, scorer: Scorer, entities: Tensor, directions: Tensor, k: int, allowed: Tensor, include_known: bool = False
    ) -> TopK:
        """As :func:`select_top_k`, among the trained entities of the mask ``allowed``, of shape (num_entities,)."""
        allowed = allowed & self.graph.trained_masks[0]
        mask, known = None if allowed.all() else allowed.to(self.device), self.known_index
        candidate_filter = CandidateFilter(None, mask, pinned=known) if include_known else CandidateFilter(known, mask)
        return select_top_k(scorer, entities, directions, k, candidate_filter)

    def score_triples(self, triples: Tensor, scores: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return each triple's score, its probability, and whether it is known: (n, 3) -> three of shape (n,).

        :param scores: those of a top-k search, shape: (n,). They are returned unless the model is reranking.
        """
        is_known = self.known_index.contains(triples)
        if not self.is_reranking and scores is None:
            scores = self.scorer.score_answers(*to_queries(triples.to(self.device), predict_heads=False)).cpu()
        if self.reranker is None or self.calibrator is None:
            if not self._has_warned:
                logger.warning("This model has no probabilities. %s", _CALIBRATION_HINT)
            self._has_warned, probabilities = True, torch.full((len(triples),), torch.nan, dtype=torch.double)
        else:
            logits = self.reranker.compute_logits(self.base_scorer, triples)
            probabilities = self.calibrator.compute_log_odds(self.graph, triples, logits).cpu().double().sigmoid()
            probabilities[is_known], scores = 1, logits.cpu() if self.is_reranking else scores
        assert scores is not None
        return scores.float(), probabilities, is_known

    def create_table(self, triples: Tensor, scores: Tensor | None = None, mark_known: bool = False) -> pd.DataFrame:
        """Return the labels and the results of :meth:`score_triples`, for triples of shape (n, 3)."""
        scores, probabilities, is_known = self.score_triples(triples, scores)
        table = pd.DataFrame(self.graph.decode_triples(triples), columns=list(ROLES), dtype=object)
        table = table.assign(score=scores.numpy(), probability=probabilities.numpy())
        return table.assign(known=is_known.numpy()) if mark_known else table
