"""The calibration of predicted probabilities."""

import copy

import numpy as np
import pandas as pd
import pytest
from oracles import create_people_dataset, generate_people_triples

import pykeen_itoe_unibi as kg

DATASET = create_people_dataset()
TEST_TRIPLES = DATASET.testing.triples


@pytest.mark.parametrize("evidence", [True, False])
def test_cardinality_and_domain_violations_have_low_probability(model, evidence):
    kg.calibrate(model, evidence=evidence)
    known = [x for split in (DATASET.training, DATASET.validation) for x in split.triples if x[1] == "gender"]
    cardinality_violations = [(h, r, "male" if t == "female" else "female") for h, r, t in known]
    domain_violations = [(f"film{i}", "gender", gender) for i in range(30) for gender in ("female", "male")]
    for triples in (cardinality_violations, domain_violations):
        assert kg.score_triples(model, triples).probability.mean() < 0.03
    # The last five contradict only validation triples.
    assert kg.score_triples(model, cardinality_violations[-5:]).probability.max() < 0.05
    # A constant low probability would satisfy the upper bounds above.
    assert kg.score_triples(model, TEST_TRIPLES[TEST_TRIPLES[:, 1] == "gender"]).probability.mean() > 0.25


def test_calibration_curve_over_all_queries(model):
    table = kg.reliability(model, TEST_TRIPLES, bins=4)
    assert table.queries.sum() == pytest.approx(2 * model.num_entities * model.num_real_relations, rel=0.02)
    predicted_hits, observed_hits = ((table[column] * table.queries).sum() for column in ("probability", "accuracy"))
    assert 0.7 < predicted_hits / observed_hits < 1.4 and table.accuracy.iloc[-1] > 0.7 and table.accuracy[0] < 0.03


def test_calibrate_adds_probabilities_without_changing_ranks(trained_results, caplog, monkeypatch):
    monkeypatch.setattr("pykeen_itoe_unibi.reranking.training._STEP_COUNTS", (40,))
    model = copy.deepcopy(trained_results["ItoE"].model)
    before = kg.predict(model, "virus", "causes", k=20)
    assert before.probability.isna().all() and "calibrate" in caplog.text
    kg.calibrate(model)
    after = kg.predict(model, "virus", "causes", k=20)
    pd.testing.assert_frame_equal(*(x.drop(columns="probability") for x in (before, after)))
    assert after.probability.between(0, 1).all()
    model.post_parameter_update()
    assert model.state.reranker is None


def test_negatives_improve_classification_accuracy_without_changing_ranks(model):
    true_triples, rng = set(generate_people_triples()), np.random.default_rng(0)

    def corrupt_tails(triples):
        tails = {r: [t for _, relation, t in triples if relation == r] for _, r, _ in triples}
        return [x for h, r, _ in triples if (x := (h, r, rng.choice(tails[r]))) not in true_triples]

    def compute_accuracy():
        positive, negative = (kg.score_triples(model, x).probability for x in (TEST_TRIPLES, test_negatives))
        return np.mean([*(positive > 0.5), *(negative < 0.5)])

    test_negatives, metrics = corrupt_tails(TEST_TRIPLES), kg.evaluate(model, TEST_TRIPLES)
    initial_accuracy = compute_accuracy()
    kg.calibrate(model, negatives=corrupt_tails(DATASET.validation.triples))
    assert compute_accuracy() > initial_accuracy + 0.05 and kg.evaluate(model, TEST_TRIPLES) == metrics
