"""The novelty bias, against a reference implementation."""

import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
from oracles import assert_close, compute_all_scores, create_random_factory, create_random_model
from pykeen.evaluation import RankBasedEvaluator

import pykeen_itoe_unibi as api


def compute_expected_biases(factory, weight):
    """Compute the biases from answer counts: shape (num_directions, num_entities)."""
    biases = torch.zeros(factory.num_relations, factory.num_entities, dtype=torch.float64)
    for direction in range(factory.num_relations):
        triples = [(h, t) for h, r, t in factory.mapped_triples.tolist() if r == direction // 2]
        answer_counts = Counter(h if direction % 2 else t for h, t in triples)
        singleton_rate = (sum(count == 1 for count in answer_counts.values()) + 0.5) / (len(triples) + 1)
        for entity in set(range(factory.num_entities)) - set(answer_counts):
            biases[direction, entity] = -weight * math.log(1 - singleton_rate)
    return biases


@pytest.mark.parametrize("variant", ["O2", "hyperboloid"])
def test_bias_applies_in_evaluation_mode_only(variant):
    model = create_random_model(variant, create_random_factory(triples=25), novelty=1.5)
    base_scores, biases = compute_all_scores(model), compute_expected_biases(model.triples_factory, 1.5)
    assert (biases > 0).any() and (biases == 0).any()
    triples, biased_scores = (
        torch.cartesian_prod(torch.arange(2), torch.arange(6), torch.arange(13)),
        base_scores + biases,
    )
    h, r, t = triples.T
    shared_ids, per_query_ids = torch.tensor([2, 0, 1]), torch.randint(3, (len(h), 4))
    assert_close(model.score_hrt(triples)[:, 0], biased_scores[h, r, t])
    for score_method, batch, keyword, expected in (
        (model.score_t, triples[:, :2], "tails", biased_scores[h, r]),
        (model.score_h, triples[:, 1:], "heads", biased_scores[:, r, t].T),
        (model.score_r, triples[:, 0::2], "relations", biased_scores[h, :, t]),
    ):
        assert_close(score_method(batch, slice_size=2), expected)
        assert_close(score_method(batch, **{keyword: shared_ids}), expected[:, shared_ids])
        assert_close(score_method(batch, **{keyword: per_query_ids}), expected.gather(1, per_query_ids))
    assert_close(model.train().score_t(triples[:, :2]), base_scores[h, r])


def test_evaluators_storage_and_export_preserve_bias(tmp_path):
    model = create_random_model("O2", create_random_factory(triples=25), novelty=3.0)
    test_triples = create_random_factory(seed=1).mapped_triples
    api.save(model, tmp_path)
    options = {"additional_filter_triples": [model.triples_factory.mapped_triples], "use_tqdm": False}
    expected_mrr = RankBasedEvaluator().evaluate(model, test_triples, **options).get_metric("mrr")
    actual_mrr = api.FastRankBasedEvaluator().evaluate(api.load(tmp_path), test_triples, **options).get_metric("mrr")
    assert actual_mrr == pytest.approx(expected_mrr)

    api.export(model, tmp_path)
    assert not json.loads((tmp_path / "embeddings.json").read_text())["inner_product_ranks_as_the_model"]
    exported = np.load(tmp_path / "novelty_biases.npy")[:, None] * np.load(tmp_path / "is_new.npy")
    assert_close(torch.from_numpy(exported), compute_expected_biases(model.triples_factory, 3.0))


def test_novelty_requires_inverse_triples():
    with pytest.raises(ValueError, match="create_inverse_triples"):
        api.UniBi(triples_factory=create_random_factory(inverse=False), novelty=1)
