"""The embedding scores as features."""

from torch import Tensor

from .base import FeatureExtractor, TripleBatch


class ScoreFeatures(FeatureExtractor):
    """The scores s(t, r⁻¹, h) and s(h, r, t). The network's skip connection expects them as the first two features."""

    name, order, is_cheap = "scores", 0, True

    def compute(self, batch: TripleBatch) -> Tensor:
        return batch.scorer.score_answers(batch.entities, batch.directions, batch.answers).view(2, -1).float()
