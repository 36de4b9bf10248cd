"""The scoring methods of both models, against the dense reference implementation."""

import pytest
import torch
from oracles import (
    VARIANTS,
    assert_close,
    compute_all_scores,
    compute_gradients,
    create_random_factory,
    create_random_model,
)
from pykeen.evaluation import RankBasedEvaluator

from pykeen_itoe_unibi import FastRankBasedEvaluator, ItoE, UniBi
from pykeen_itoe_unibi.geometry.rotations import to_dense


@pytest.mark.parametrize("variant", VARIANTS)
def test_scores_and_gradients_match_dense_reference(variant, monkeypatch):
    monkeypatch.setattr("pykeen_itoe_unibi.scoring.interaction._CPU_HEAD_CHUNK_SIZE", 5)
    model = create_random_model(variant)
    triples, dense_scores = model.triples_factory.mapped_triples[::3], compute_all_scores(model)
    h, r, t = triples.T
    shared_ids, per_query_ids = torch.tensor([2, 0, 1]), torch.randint(3, (len(h), 4))
    representations = model._get_representations(h, r, t, mode=None)
    cases = [
        (model.score_hrt(triples)[:, 0], dense_scores[h, r, t]),
        (model.interaction(*representations), dense_scores[h, r, t]),
    ]
    for score_method, batch, keyword, expected in (
        (model.score_t, triples[:, :2], "tails", dense_scores[h, r]),
        (model.score_h, triples[:, 1:], "heads", dense_scores[:, r, t].T),
        (model.score_r, triples[:, 0::2], "relations", dense_scores[h, :, t]),
    ):
        cases += [(score_method(batch), expected), (score_method(batch, slice_size=2), expected)]
        cases += [(score_method(batch[:2]), expected[:2])]
        cases += [(score_method(batch, **{keyword: shared_ids}), expected[:, shared_ids])]
        cases += [(score_method(batch, **{keyword: per_query_ids}), expected.gather(1, per_query_ids))]
    for actual, expected in cases:
        weights = torch.randn(expected.shape)
        assert_close(actual, expected)
        assert_close(
            compute_gradients((weights * actual).sum(), model),
            compute_gradients((weights * expected).sum(), model),
            1e-3,
        )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rotation", ["O2", "O3"])
def test_unibi_scores_are_bounded_and_spectral_norm_is_one(rotation, seed):
    model = UniBi(
        triples_factory=create_random_factory(),
        embedding_dim=8,
        rotation=rotation,
        gamma=1,
        init_scale=10.0**seed,
        random_seed=seed,
    )
    scores = model.predict_t(torch.cartesian_prod(torch.arange(13), torch.arange(3)))
    assert 0.3 < scores.abs().max() <= 1 + 1e-6
    tables = model.get_relation_rows()
    singular_values = torch.linalg.svdvals(to_dense(model.interaction.prepare_relations(tables)))
    assert_close(singular_values[:, 0], torch.ones(6))
    assert_close(singular_values, model.interaction.compute_diagonal(tables).abs().sort(descending=True).values)


def test_noise_is_sampled_in_training_mode_only():
    model, batch = create_random_model("poincare", diffusion="noise"), torch.tensor([[0, 1], [2, 0]])
    assert torch.equal(model.predict_t(batch), model.predict_t(batch))
    model.train()
    assert not torch.equal(model.score_t(batch), model.score_t(batch))


@pytest.mark.parametrize("evaluator", [RankBasedEvaluator, FastRankBasedEvaluator])
@pytest.mark.parametrize("variant", ["O2", "sphere", "hyperboloid"])
def test_nan_weights_raise_during_evaluation(variant, evaluator):
    model = create_random_model(variant)
    next(model.entity_representations[0].parameters()).data[5] = torch.nan
    with pytest.raises(RuntimeError, match="NaN"):
        evaluator().evaluate(model, model.triples_factory.mapped_triples, additional_filter_triples=[], use_tqdm=False)


@pytest.mark.parametrize(
    "cls, settings, message",
    [
        (ItoE, {"manifold": "torus"}, "manifold 'torus'"),
        (ItoE, {"curvature": 0}, "curvature"),
        (ItoE, {"embedding_dim": 7}, "even"),
        (UniBi, {"rotation": "O(3)", "embedding_dim": 50}, "multiple of 4, not 50"),
        (UniBi, {"gamma": -1}, "gamma"),
    ],
)
def test_constructor_rejects_invalid_setting(cls, settings, message):
    with pytest.raises(ValueError, match=message):
        cls(triples_factory=create_random_factory(), **settings)
