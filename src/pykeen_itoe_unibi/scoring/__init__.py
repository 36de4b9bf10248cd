"""From a model's weights to scores, filtered ranks and top-k answers."""

lazy from .filtering import CandidateFilter
lazy from .interaction import Candidates, FactorizedInteraction, Queries, QueryEncoding, Tables
lazy from .model import FactorizedModel
lazy from .novelty import NoveltyBias, NoveltyScorer
lazy from .ranking import compute_ranks, select_top_k
lazy from .scorer import MAX_BATCH_SCORES, EmbeddingScorer, PyKEENScorer, Scorer, ScorerWrapper, TopK
