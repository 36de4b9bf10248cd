"""``FastRankBasedEvaluator``, against PyKEEN's evaluator and brute-force ranks."""

import pytest
import torch
from oracles import create_random_factory, create_random_model
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import CooccurrenceFilteredModel, TransE

from pykeen_itoe_unibi import FastRankBasedEvaluator
from pykeen_itoe_unibi.scoring.scorer import EmbeddingScorer

TEST_TRIPLES = create_random_factory(triples=30, seed=1).mapped_triples


def assert_metrics_match_pykeen(model, triples, evaluator, **options):
    """Compare all metrics of ``evaluator`` with PyKEEN's, on ``triples`` of shape (n, 3)."""
    options["use_tqdm"] = False
    expected = RankBasedEvaluator().evaluate(model, triples, **options)
    actual = evaluator.evaluate(model, triples, batch_size=4, **options)
    assert type(actual) is type(expected)
    assert actual.to_flat_dict() == pytest.approx(expected.to_flat_dict(), rel=1e-5, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("variant", ["O2", "hyperboloid", "paper-sphere", "TransE"])
def test_all_metrics_match_pykeen(variant, inverse):
    factory = create_random_factory(inverse=inverse)
    model = (
        TransE(triples_factory=factory, random_seed=0) if variant == "TransE" else create_random_model(variant, factory)
    )
    assert_metrics_match_pykeen(
        model, TEST_TRIPLES, FastRankBasedEvaluator(), additional_filter_triples=factory.mapped_triples
    )


def test_small_test_set_is_filtered_with_model_index():
    model = create_random_model("O2", create_random_factory(20, 2, 400))
    test_triples = create_random_factory(20, 2, 4, seed=1).mapped_triples
    assert len(model.graph.triples) > 50 * len(test_triples)
    assert_metrics_match_pykeen(
        model, test_triples, FastRankBasedEvaluator(), additional_filter_triples=model.graph.triples
    )


def test_ties_and_restrictions_match_pykeen():
    model = create_random_model("unconstrained")
    next(model.entity_representations[0].parameters()).data[::2] = 0
    options = {"additional_filter_triples": [model.triples_factory.mapped_triples]}
    assert_metrics_match_pykeen(model, torch.cat([TEST_TRIPLES, TEST_TRIPLES[:3]]), FastRankBasedEvaluator(), **options)
    assert_metrics_match_pykeen(model, TEST_TRIPLES, FastRankBasedEvaluator(), targets=["tail"], **options)
    assert_metrics_match_pykeen(
        model,
        TEST_TRIPLES,
        FastRankBasedEvaluator(),
        restrict_entities_to=range(9),
        pre_filtered_triples=False,
        **options,
    )


def test_unfiltered_ranks_match_brute_force():
    model = create_random_model("poincare")
    scores = model.predict_t(TEST_TRIPLES[:, :2])
    ranks = (scores >= scores.gather(1, TEST_TRIPLES[:, 2:])).sum(1).double()
    result = FastRankBasedEvaluator(filtered=False).evaluate(model, TEST_TRIPLES, use_tqdm=False)
    assert result.get_metric("tail.realistic.mr") == pytest.approx(ranks.mean().item())


def test_known_triples_replace_additional_filter_triples():
    model = create_random_model("O2")
    known_triples = [model.triples_factory.mapped_triples]
    expected = RankBasedEvaluator().evaluate(
        model, TEST_TRIPLES, additional_filter_triples=known_triples, use_tqdm=False
    )
    actual = FastRankBasedEvaluator(known_triples=known_triples).evaluate(model, TEST_TRIPLES, use_tqdm=False)
    assert actual.get_metric("mrr") == pytest.approx(expected.get_metric("mrr"))
    unfiltered = FastRankBasedEvaluator(known_triples=known_triples, filtered=False).evaluate(
        model, TEST_TRIPLES, use_tqdm=False
    )
    assert unfiltered.get_metric("mrr") == FastRankBasedEvaluator(filtered=False).evaluate(
        model, TEST_TRIPLES
    ).get_metric("mrr")
    assert unfiltered.get_metric("mrr") < expected.get_metric("mrr")


@pytest.mark.parametrize("kind", ["wrapper", "sigmoid"])
def test_postprocessed_predictions_match_pykeen(kind):
    factory = create_random_factory(triples=25, inverse=False)
    model = create_random_model("O2", factory, gamma=300, predict_with_sigmoid=True)
    if kind == "wrapper":
        model = CooccurrenceFilteredModel(triples_factory=factory, base="TransE", random_seed=0)
    options = {"additional_filter_triples": factory.mapped_triples, "use_tqdm": False}
    actual, expected = (
        x().evaluate(model, TEST_TRIPLES, **options) for x in (FastRankBasedEvaluator, RankBasedEvaluator)
    )
    for metric in ("mrr", "both.optimistic.mr", "both.pessimistic.mr"):
        assert actual.get_metric(metric) == pytest.approx(expected.get_metric(metric))


def test_batch_size_is_reduced_on_out_of_memory_error(monkeypatch):
    model, score_all = create_random_model("O2"), EmbeddingScorer.score_all

    def score_with_memory_limit(self, entities, *arguments):
        if len(entities) > 1:
            raise torch.OutOfMemoryError
        return score_all(self, entities, *arguments)

    monkeypatch.setattr(EmbeddingScorer, "score_all", score_with_memory_limit)
    assert_metrics_match_pykeen(
        model, TEST_TRIPLES, FastRankBasedEvaluator(), additional_filter_triples=model.graph.triples
    )
