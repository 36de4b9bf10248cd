"""Calibration: from the reranker's logits to the log-odds that a triple is a missing fact."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from ..graph import Graph, TripleIndex, to_bidirectional_queries, to_triples
from ..scoring import CandidateFilter, Scorer, select_top_k

#: A direction is functional if fewer than this fraction of its queries have several answers.
_MAX_FUNCTIONAL_RATE = 0.05
#: Limits on the queries of one relation and stratum, on all queries, and on their scores, when biases are fitted.
_MAX_RELATION_QUERIES, _MAX_QUERIES, _MAX_SCORES = 1000, 20_000, 2**31
#: The answers of a query that count when biases are fitted.
NUM_COUNTED_ANSWERS = 8


@dataclass(frozen=True, eq=False)
class Calibrator:
    """Platt scaling for each relation, and a bound for functional relations. All zeros is the identity scaling."""

    #: The log slope and the intercept, shape: (num_relations, 2).
    coefficients: Tensor

    @classmethod
    def create_identity(cls, num_relations: int) -> Self:
        return cls(torch.zeros(num_relations, 2))

    @classmethod
    @torch.enable_grad()
    def fit(cls, logits: Tensor, relations: Tensor, is_true: Tensor, num_relations: int) -> Self:
        """Fit to labelled triples, all of shape (n,). Each relation is shrunk towards shared coefficients."""
        shared, deviations = torch.zeros(2, requires_grad=True), torch.zeros(num_relations, 2, requires_grad=True)
        optimizer = torch.optim.LBFGS([shared, deviations], max_iter=200, line_search_fn="strong_wolfe")
        center = logits.mean()

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            log_slopes, intercepts = (shared + deviations)[relations].unbind(1)
            scaled = (logits - center) * log_slopes.exp() + intercepts
            loss = binary_cross_entropy_with_logits(scaled, is_true.float(), reduction="sum")
            loss = loss + (deviations.square() * torch.tensor([4.0, 0.25])).sum() + shared.square().sum() / 10
            loss.backward()
            return loss

        optimizer.step(compute_loss)
        log_slopes, intercepts = (shared + deviations).detach().unbind(1)
        return cls(torch.stack([log_slopes, intercepts - center * log_slopes.exp()], dim=1))

    def with_graph(self, graph: Graph) -> Calibrator:
        """Return the calibrator for an updated graph, whose new relations get the mean coefficients."""
        num_new = len(graph.relations) - len(self.coefficients)
        return Calibrator(torch.cat([self.coefficients, self.coefficients.mean(0).expand(num_new, 2)]))

    def compute_log_odds(self, graph: Graph, triples: Tensor, logits: Tensor) -> Tensor:
        """Return the calibrated log-odds of unknown triples: (n, 3), (n,) -> (n,)."""
        triples = triples.to(logits.device)
        log_slopes, intercepts = self.coefficients.to(logits.device).index_select(0, triples[:, 1]).unbind(1)
        log_odds = logits * log_slopes.exp() + intercepts
        if not len(graph.held_out):
            return log_odds
        # Features never see held-out triples. But a held-out answer to a functional query makes all others unlikely.
        entities, directions, _ = to_bidirectional_queries(triples)
        rates = graph.multi_answer_rates.to(logits.device)[directions]
        rows = (rates < _MAX_FUNCTIONAL_RATE).nonzero().squeeze(1)
        rows = rows[graph.held_out_index.count_answers(entities[rows], directions[rows]) > 0]
        bounds = torch.full_like(rates, torch.inf).index_copy_(0, rows, rates[rows].log()).view(2, -1).amin(0)
        return torch.where(bounds.isfinite(), logsigmoid(log_odds) + bounds, log_odds)


def fit_relation_biases(scorer: Scorer, training: TripleIndex, validation: TripleIndex) -> Tensor:
    """Lower the logits of the relations that predict more validation triples than there are: shape (num_relations,).

    The networks see few unanswered queries of any one relation, so they may find a relation's one obvious answer
    probable for every entity. A relation's logits shift together, so no rank changes.
    """
    entities, directions, weights = map(torch.cat, zip(*_sample_by_relation(training, validation), strict=True))
    logits, answers = select_top_k(scorer, entities, directions, NUM_COUNTED_ANSWERS, CandidateFilter(training))
    triples, relations = to_triples(entities[:, None], directions[:, None], answers), directions // 2

    def sum_by_relation(values: Tensor) -> Tensor:
        return torch.zeros(training.num_directions // 2).index_add_(0, relations, values)

    observed = sum_by_relation(weights * validation.contains(triples).sum(1))
    biases = torch.zeros_like(observed)
    for _ in range(40):  # in small steps, while the excess is over two standard errors of sampling and of holding out
        expected = (logits + (biases[relations, None] + math.log(2))).sigmoid().sum(1) / 2
        variance = sum_by_relation(weights * (weights - 1) * expected.square()) + sum_by_relation(weights * expected)
        biases -= 0.2 * (sum_by_relation(weights * expected) > observed + 2 * variance.sqrt())
    return biases


def _sample_by_relation(training: TripleIndex, validation: TripleIndex) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Sample each relation's queries with a validation answer, with training answers only, and with no answer.

    Yields entities, directions and inverse sampling probabilities, each of shape (n,).
    """
    num_entities, num_directions = training.num_entities, training.num_directions
    strata = [[x.cpu() for x in index.list_queries()[:2]] for index in (validation, training)]
    # Each relation is queried from the side that has more queries, and thus fewer answers to each.
    sides = torch.arange(0, num_directions, 2) + strata[1][1].bincount(minlength=num_directions).view(-1, 2).argmax(1)
    max_queries = min(_MAX_QUERIES, _MAX_SCORES // num_entities)
    size = min(max(max_queries // len(sides), 1), _MAX_RELATION_QUERIES, num_entities)
    for stratum in range(3):
        if stratum < len(strata):
            entities, directions = strata[stratum]
            weights = (directions.bincount(minlength=num_directions) / size).clamp_min(1)[directions]
            mask = torch.isin(directions, sides) & (torch.rand(len(weights)) * weights < 1)
        else:
            entities, directions = torch.randperm(num_entities)[:size].repeat(len(sides)), sides.repeat_interleave(size)
            weights, mask = torch.full(entities.shape, num_entities / size), torch.ones_like(entities, dtype=torch.bool)
        rows = mask.nonzero().flatten()
        for index in (validation, training)[:stratum]:
            rows = rows[index.count_answers(entities[rows], directions[rows]) == 0]
        yield entities[rows], directions[rows], weights[rows]
