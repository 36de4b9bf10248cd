"""Positive-unlabelled training of the reranker's networks, and the fit of its relation biases."""

from dataclasses import replace

import pytest
import torch

from pykeen_itoe_unibi.graph import create_empty_triples
from pykeen_itoe_unibi.reranking import Calibrator, Reranker, RerankingScorer
from pykeen_itoe_unibi.reranking.calibration import NUM_COUNTED_ANSWERS, fit_relation_biases
from pykeen_itoe_unibi.reranking.examples import Examples, Stratum
from pykeen_itoe_unibi.reranking.training import train_ensemble


def test_network_estimates_probability_that_unlabelled_candidate_is_true():
    """A candidate with the indicator feature is true with probability 0.6, and half of the true ones are labelled."""
    torch.manual_seed(0)
    shape = 4000, 8  # (num_queries, num_candidates)
    has_indicator = torch.rand(shape) < 0.3
    is_true = has_indicator & (torch.rand(shape) < 0.6)
    is_positive = is_true & (torch.rand(shape) < 0.5)
    features = torch.stack([torch.zeros(shape), torch.zeros(shape), has_indicator], dim=2).half()
    directions = torch.zeros(len(features), dtype=torch.long)
    examples = Examples(features, directions, is_positive, ~is_positive, folds=torch.randint(4, shape))
    networks, _ = train_ensemble([Stratum(examples, 1.0)], num_relations=1)
    probabilities = networks[0](examples.features.float(), directions).sigmoid()  # standardized in place by training
    expected = is_true[has_indicator & ~is_positive].float().mean().item()
    assert probabilities[has_indicator].mean().item() == pytest.approx(expected, abs=0.05)
    assert probabilities[~has_indicator].max() < 0.02


def test_relation_bias_cancels_overconfident_logits(reranked_result):
    model, graph = reranked_result.model, reranked_result.model.graph
    reranker, relation_id = model.get_reranker(), graph.relations.label_to_id["likes"]
    inflated_biases = reranker.state.relation_biases.index_add(0, torch.tensor([relation_id]), torch.tensor([4.0]))
    scorer = RerankingScorer(
        model.create_base_scorer(),
        Reranker(replace(reranker.state, relation_biases=inflated_biases), reranker.features),
        Calibrator.create_identity(len(graph.relations)),
        replace(graph, held_out=create_empty_triples()),
        NUM_COUNTED_ANSWERS,
    )
    biases = fit_relation_biases(scorer, graph.index, graph.held_out_index)
    assert biases[relation_id] == pytest.approx(-4, abs=1) and biases.sum() - biases[relation_id] > -0.5
