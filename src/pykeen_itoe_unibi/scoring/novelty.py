"""A bias towards the answers that training cannot favor: entities that never answered the relation.

Every true answer in training has a training triple of its relation, so a model learns to rank other entities low. Yet
a missing hypernym mostly belongs to a word that has none so far.
"""

import torch
from torch import Tensor

from ..graph import TripleIndex
from .scorer import Scorer, ScorerWrapper


class NoveltyBias:
    """The bias ``-weight · log(1 - q)`` of each relation and inverse relation.

    q is the fraction of the relation's triples whose answer occurs only once: the Good-Turing estimate of the
    probability that the next answer is new.

    :param index: the training triples.
    """

    def __init__(self, index: TripleIndex, weight: float) -> None:
        answers, inverse_directions, counts = index.list_queries()
        directions = inverse_directions ^ 1
        #: Whether an entity never answered a direction, shape: (num_directions, num_entities).
        self.is_new = torch.ones(index.num_directions, index.num_entities, dtype=torch.bool, device=answers.device)
        self.is_new[directions, answers] = False
        singletons, totals = (directions.bincount(x.float(), index.num_directions) for x in (counts == 1, counts))
        #: Shape: (num_directions,).
        self.biases = -weight * (-(singletons + 0.5) / (totals + 1)).log1p()  # smoothed, so that q < 1


class NoveltyScorer(ScorerWrapper):
    """Adds a :class:`NoveltyBias` to the scores."""

    def __init__(self, inner: Scorer, bias: NoveltyBias) -> None:
        super().__init__(inner)
        self.bias = bias

    def score_all(self, entities: Tensor, directions: Tensor) -> Tensor:
        scores = self.inner.score_all(entities, directions)
        return scores.addcmul_(self.bias.is_new[directions], self.bias.biases[directions, None])

    def score_answers(self, entities: Tensor, directions: Tensor, answers: Tensor) -> Tensor:
        scores = self.inner.score_answers(entities, directions, answers)
        return scores.addcmul_(self.bias.is_new[directions, answers], self.bias.biases[directions])
