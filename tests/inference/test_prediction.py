"""Top-k prediction, triple scoring, candidate restriction and display names."""

import numpy as np
import pytest
from oracles import compute_all_scores, create_random_factory, create_random_model

import pykeen_itoe_unibi as kg

ROLES = ["head", "relation", "tail"]


@pytest.mark.parametrize("include_known", [False, True])
@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("variant", ["O3", "hyperboloid"])
def test_predictions_match_brute_force(variant, inverse, include_known):
    model = create_random_model(variant, create_random_factory(70, 3, 2000, inverse))
    dense, known = compute_all_scores(model).detach(), set(map(tuple, model.triples_factory.mapped_triples.tolist()))
    queries = [(5, 1, None), (None, 2, 7), (5, None, 9), (5, 1, None), (None, 0, 5)]
    labelled = [[None if x is None else f"{kind}{x}" for kind, x in zip("ere", q, strict=True)] for q in queries]
    table = kg.predict(model, queries=labelled, k=3, include_known=include_known)
    for query_number, query in enumerate(queries, 1):
        target_column, scores = query.index(None), {}
        for candidate in range(3 if target_column == 1 else 70):
            h, r, t = triple = tuple(candidate if x is None else x for x in query)
            is_inverse_query = inverse and target_column == 0
            scores[triple] = dense[t, 2 * r + 1, h] if is_inverse_query else dense[h, r * (1 + inverse), t]
        expected = sorted((x for x in scores if include_known or x not in known), key=scores.get, reverse=True)[:3]
        rows = table[table["query"] == query_number]
        assert rows[ROLES].to_numpy().tolist() == [[f"e{h}", f"r{r}", f"e{t}"] for h, r, t in expected]
        assert rows.score.tolist() == pytest.approx([scores[x].item() for x in expected], abs=1e-4)


def test_score_triples_preserves_input_order_and_matches_predict():
    model = create_random_model("sphere")
    predictions = kg.predict(model, "e1", "r0", k=99, include_known=True)
    assert len(predictions) == 13 and predictions.known.any()
    expected = predictions.iloc[[5, 0, 5, 12]].reset_index(drop=True).drop(columns=["query", "rank"])
    actual = kg.score_triples(model, expected)
    assert actual["tail"].tolist() == expected["tail"].tolist()
    assert np.allclose(actual.score, expected.score, atol=1e-4)


def test_result_is_empty_if_all_candidates_are_known():
    model = create_random_model("O2", create_random_factory(3, 1, 200))
    assert kg.predict(model, "e0", "r0").empty
    assert kg.predict(model, "e0", "r0", include_known=True).known.tolist() == [True] * 3


def test_unknown_label_error_suggests_nearest_label(trained_results):
    with pytest.raises(ValueError, match="entity 'Virrus'. Nearest: 'virus'"):
        kg.predict(trained_results["UniBi"].model, "Virrus", "causes")


def test_untrained_entity_is_counted_in_metrics_and_excluded_from_predictions():
    factory = create_random_factory()
    triples = factory.mapped_triples[(factory.mapped_triples[:, ::2] != 12).all(1)]
    model = create_random_model("O2", factory.clone_and_exchange_triples(triples))
    assert kg.evaluate(model, [("e12", "r0", "e1")])["triples_with_untrained_labels"] == 1
    assert "e12" not in set(kg.predict(model, "e1", "r0", k=99)["tail"])
    with pytest.raises(ValueError, match="'e12' has no training triple"):
        kg.predict(model, "e12", "r0")
    table = kg.predict(model, queries=[("e12", "r0", None), ("e1", "r0", None), ("e1", "unknown", None)], k=1)
    assert table["query"].tolist() == [1, 2, 3]
    assert table.problem.isna().tolist() == table.score.notna().tolist() == [False, True, False]


def test_targets_and_like_restrict_candidates(predictor, scored_triples, caplog):
    expected = scored_triples.query("head == 'p0' and relation == 'born in' and probability < 1")
    expected = expected[expected["tail"].str.startswith("film")].sort_values("probability", ascending=False)
    assert predictor.predict("p0", "born in", k=5, like="film*")["tail"].tolist() == expected["tail"][:5].tolist()
    targets = ["film3", predictor.model.graph.entities.label_to_id["film7"], "missing"]
    assert set(predictor.predict("p0", "born in", targets=targets)["tail"]) == {"film3", "film7"}
    assert "Unknown entity 'missing'" in caplog.text
    assert predictor.predict("p0", None, "film3", targets=["in"]).relation.tolist() == ["in"]
    with pytest.raises(ValueError, match="No entity matches"):
        predictor.predict("p0", "likes", like="Film*")


def test_display_names_accompany_labels(predictor):
    table = kg.Predictor(predictor.model, {"p0": "Ada", "spouse": "is married to"}).predict("p0", "likes", k=1)
    assert list(table)[2:5] == ["head", "head_name", "relation"] and table.head_name[0] == "Ada"
    h, r, t = predictor.discover("spouse", 1).loc[0, ROLES]
    reason = kg.explain(predictor.model, h, r, t, names={t: "Ada", r: "is married to"}).iloc[0]
    assert reason.path_name == f"Ada [{t}] -is married to [spouse]-> {h}" and "Y is married to X" in reason.rule
