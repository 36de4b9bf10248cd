"""Reranked predictions and ranks, through PyKEEN's API and through this package's."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from oracles import assert_close, create_people_dataset, create_random_factory, create_random_model
from pykeen.evaluation import RankBasedEvaluator
from pykeen.pipeline import pipeline
from pykeen.predict import predict_target

import pykeen_itoe_unibi as kg

DATASET = create_people_dataset()
TEST_TRIPLES = DATASET.testing.triples
ROLES = ["head", "relation", "tail"]


def test_reranking_improves_mrr_and_matches_pykeen_evaluator(reranked_result, model):
    filters = [DATASET.training.mapped_triples, DATASET.validation.mapped_triples]
    expected = RankBasedEvaluator().evaluate(
        model, DATASET.testing.mapped_triples, batch_size=64, additional_filter_triples=filters, use_tqdm=False
    )
    for metric in ("mrr", "mr"):
        assert reranked_result.get_metric(metric) == pytest.approx(expected.get_metric(metric), rel=1e-4)
    assert kg.evaluate(model, TEST_TRIPLES)["mrr"] == pytest.approx(reranked_result.get_metric("mrr"))
    kg.calibrate(model, evidence=False)
    assert reranked_result.get_metric("mrr") > kg.evaluate(model, TEST_TRIPLES)["mrr"] + 0.1


@pytest.mark.parametrize("training_loop", ["OneVsAll", "LCWA"])
def test_pipeline_fits_reranker_independently_of_test_triples(training_loop, monkeypatch):
    monkeypatch.setattr("pykeen_itoe_unibi.reranking.training._STEP_COUNTS", (40,))

    def run_pipeline(testing):
        return pipeline(
            training=DATASET.training,
            validation=DATASET.validation,
            testing=testing,
            model="ItoE",
            model_kwargs={"embedding_dim": 4, "evidence": True},
            training_loop=training_loop,
            training_loop_kwargs={"automatic_memory_optimization": False},
            training_kwargs={"batch_size": 256},
            loss="CrossEntropy",
            epochs=1,
            random_seed=0,
            use_tqdm=False,
            evaluator="FastRankBased",
            device="cpu",
        )

    other_testing = DATASET.testing.clone_and_exchange_triples(DATASET.testing.mapped_triples[:9].flip(1))
    first, second = run_pipeline(DATASET.testing), run_pipeline(other_testing)
    assert first.model.is_reranking() and first.get_metric("mrr") > 0.2
    queries = DATASET.testing.mapped_triples[:, :2]
    assert torch.equal(first.model.predict_t(queries), second.model.predict_t(queries))


def test_reranking_is_opt_in_and_requires_validation_triples(trained_results):
    assert not trained_results["UniBi"].model.is_reranking()
    with pytest.raises(ValueError, match="validation triples"):
        pipeline(training=DATASET.training, testing=DATASET.testing, model="UniBi", model_kwargs={"evidence": True})


def test_probability_is_independent_of_query_target_and_batch(model):
    has_trained_entities = np.isin(TEST_TRIPLES[:, ::2], DATASET.training.triples).all(1)
    predictor, triples = kg.Predictor(model), TEST_TRIPLES[has_trained_entities][:25].tolist()
    expected = predictor.score_triples(triples).set_index(ROLES)
    for target_column in range(3):
        queries = [[None if i == target_column else x for i, x in enumerate(triple)] for triple in triples]
        table = predictor.predict(queries=queries, k=400)
        assert (table.groupby("query").probability.diff().dropna() <= 1e-6).all()
        actual = table.drop_duplicates(ROLES).set_index(ROLES).loc[expected.index]
        assert np.allclose(actual[["score", "probability"]], expected[["score", "probability"]], atol=1e-4)
    assert predictor.score_triples(triples[3:4]).probability[0] == pytest.approx(expected.probability.iloc[3], abs=1e-5)
    table = predictor.predict("p0", "likes", include_known=True)
    assert table.known[0] and (table.probability == 1).tolist() == table.known.tolist()


def test_known_answers_rank_first_ordered_by_embedding_score(model):
    queries = [(None, "gender", "male"), ("p0", "likes", None), (None, "gender", "female")]
    table, baseline = kg.predict(model, queries=queries, k=4, include_known=True), copy.deepcopy(model)
    kg.calibrate(baseline, evidence=False)
    baseline_table = kg.predict(baseline, queries=queries, k=1000, include_known=True)
    expected = baseline_table[baseline_table.known].groupby("query").head(4)
    assert table[table.known][ROLES].to_numpy().tolist() == expected[ROLES].to_numpy().tolist() and len(expected) > 8


def test_pykeen_predict_target_returns_reranked_scores(model):
    head, relation, _ = next(x for x in TEST_TRIPLES if x[1] == "citizen of")
    expected = kg.predict(model, head, relation, k=3)
    actual = predict_target(model, head=head, relation=relation, triples_factory=model.triples_factory).df
    assert actual.tail_label[:3].tolist() == expected["tail"].tolist()
    assert actual.score[:3].tolist() == pytest.approx(expected.score.tolist(), abs=1e-4)


def test_small_validation_set_falls_back_to_embedding_scores():
    baseline, model = create_random_model("O2"), create_random_model("O2", evidence=True)
    kg.calibrate(model, create_random_factory(triples=20, seed=1))
    assert model.state.reranker is not None and kg.rules(model).empty
    assert_close(*(x.predict_t(baseline.graph.triples[:, :2]) for x in (baseline, model)), 0)
    assert "embeddings alone" in kg.explain(model, "e0", "r0", "e1").rule[0]


def test_reranker_is_saved_and_noted_in_export_metadata(model, tmp_path):
    kg.save(model, tmp_path)
    pd.testing.assert_frame_equal(*(kg.predict(x, "p1", "likes") for x in (model, kg.load(tmp_path))))
    kg.export(model, tmp_path)
    assert "shortlist, not the final order" in (tmp_path / "embeddings.json").read_text()
