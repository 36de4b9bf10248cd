"""The reranker, which rescores each query's top candidates with graph features, and the calibration of its logits."""

lazy from .calibration import Calibrator
lazy from .examples import sample_queries
lazy from .feature_set import SHORTLIST_SIZE
lazy from .fitting import MIN_CALIBRATION_TRIPLES, fit_reranker
lazy from .reranker import Reranker, RerankerState
lazy from .scorer import RerankingScorer
