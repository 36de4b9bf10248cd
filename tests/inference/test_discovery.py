"""Fact discovery, compared with exhaustive scoring."""

import numpy as np
import pytest
from oracles import create_people_dataset

ROLES = ["head", "relation", "tail"]


def to_canonical_triples(table):
    """Return the rows as tuples, with the entities of the symmetric relation ``spouse`` in sorted order."""
    return [(r, *sorted((h, t))) if r == "spouse" else (h, r, t) for h, r, t in table[ROLES].to_numpy()]


@pytest.mark.parametrize("options", [{}, {"relation": "likes"}, {"like": "country*"}])
def test_pruned_search_recalls_exhaustive_top_k(predictor, scored_triples, options):
    expected = scored_triples[scored_triples.probability < 1].sort_values("probability", ascending=False)
    if "relation" in options:
        expected = expected[expected.relation == "likes"]
    if "like" in options:
        expected = expected[expected["head"].str.startswith("country") | expected["tail"].str.startswith("country")]
    expected_top_k = list(dict.fromkeys(to_canonical_triples(expected.head(300))))[:100]
    actual = predictor.discover(k=100, **options)
    assert list(actual) == list(predictor.predict("p0", "likes")) and actual.probability.is_monotonic_decreasing
    assert len(set(to_canonical_triples(actual)) & set(expected_top_k)) >= 99


def test_symmetric_triples_are_deduplicated(predictor):
    triples = to_canonical_triples(predictor.discover("spouse", k=60, targets=["p0"]))
    assert len(set(triples)) == len(triples) == 60 and all("p0" in triple for triple in triples)


def test_top_discoveries_have_high_precision_on_test_split(predictor):
    test_triples = set(map(tuple, create_people_dataset().testing.triples))
    assert np.mean([tuple(x) in test_triples for x in predictor.discover(k=30)[ROLES].to_numpy()]) > 0.8
