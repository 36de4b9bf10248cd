"""The model-specific analyses: diffusion widths, trajectories and relation spectra."""

import io

import numpy as np
import pytest
import torch
from oracles import MANIFOLDS, assert_close, create_random_factory, create_random_model
from pykeen.datasets import UMLS
from pykeen.models import CP, RESCAL
from pykeen.pipeline import pipeline

import pykeen_itoe_unibi as api
from pykeen_itoe_unibi.analysis import plots


def test_diffusion_width_correlates_with_tail_count_and_preserves_scores(trained_results):
    model, queries = trained_results["ItoE"].model, torch.tensor([[0, 0], [5, 3]])
    scores = model.predict_t(queries).detach()
    # Fitted on untrained embeddings, the widths reach 0.90 on the training triples and 0.84 on the test triples.
    for triples in (None, UMLS().testing):
        table = api.diffusion_table(model, triples)
        assert table.width.corr(table.tails, method="spearman") > 0.95
    assert torch.equal(scores, model.predict_t(queries))


@pytest.mark.parametrize("manifold", MANIFOLDS)
def test_noise_is_isotropic_with_predicted_width(manifold):
    model = create_random_model(manifold, diffusion="noise")
    interaction, num_samples = model.interaction, 20_000
    with torch.no_grad():
        entities, indices = model.get_entity_rows(torch.full((num_samples,), 3)), torch.full((num_samples,), 2)
        relations = interaction.prepare_relations(model.get_relation_rows())
        end_points = interaction.take_step(entities, relations, indices, 0.1 * torch.randn(num_samples, 8))
        drift_points = interaction.encode_queries(entities, relations, indices).image  # no noise in evaluation mode
        drift = interaction.manifold.log(entities[0], drift_points)
        noise = (interaction.manifold.log(entities[0], end_points) - drift) / 0.1
        standardized = noise / (
            model.predict_diffusion(torch.tensor([[3, 1]])) * (relations["curvature"][2] / 8).sqrt()
        )
    assert_close(standardized.mean(0), torch.zeros(8), 0.03)
    assert_close(standardized.T.cov(), torch.eye(8), 0.04)


@pytest.mark.parametrize("snap", [False, True])
@pytest.mark.parametrize("manifold", MANIFOLDS[1:])
def test_trajectories_are_reproducible_and_on_manifold(manifold, snap):
    model = create_random_model(manifold, diffusion="noise")
    first, repeated, reseeded = (
        api.sample_trajectories(model, "e1", ["r0", "r2"], 3, 20, seed, snap=snap) for seed in (0, 0, 1)
    )
    assert torch.equal(first.points, repeated.points) and first.steps.equals(repeated.steps)
    assert not torch.equal(first.points, reseeded.points) and first.points.shape[:2] == (20, 7)
    squares = first.points.double().square()
    if manifold == "poincare":
        assert squares.sum(-1).max() < 1
    else:
        sign = 1 if manifold == "sphere" else -1
        assert ((squares[..., 0] + sign * squares[..., 1:].sum(-1) - 1).abs() < 1e-5 * (1 + squares[..., 0])).all()


def test_noiseless_step_is_top_answer_and_noisy_steps_vary(trained_results):
    model = trained_results["ItoE"].model
    top_answer = api.predict(model, "virus", "causes", k=1, include_known=True)
    step = api.sample_trajectories(model, "virus", "causes", noise=0, samples=1, allow_stay=True).steps
    assert (step.entity[0], step.score[0]) == (top_answer["tail"][0], pytest.approx(top_answer.score[0], abs=1e-3))
    trajectories = api.sample_trajectories(model, "virus", ["causes", "isa"])
    assert len(trajectories.destinations(1)) > 2
    dataset = UMLS()
    triples = np.concatenate([x.triples for x in (dataset.training, dataset.validation, dataset.testing)])
    true_tails = {t for h, r, t in triples if (h, r) == ("virus", "causes")}
    first_steps = trajectories.steps.query("step == 1")
    assert first_steps.entity.isin(true_tails).mean() > 0.7  # an untrained model has a precision of 0.05
    figure = plots.trajectories(trajectories, {"virus": "$\\bad$"})
    figure.savefig(io.BytesIO())
    assert figure.axes[1].texts[0].get_text() == "$\\bad$"


def test_spectra_match_svd_of_relation_matrix(trained_results):
    model = trained_results["UniBi"].model
    row = api.relation_spectra(model).set_index("relation").loc["isa"]
    singular_values = np.linalg.svd(api.relation_matrix(model, "isa").numpy(), compute_uv=False)
    assert row.singular_values == pytest.approx(singular_values, abs=1e-5)
    assert row.imbalance == pytest.approx(((singular_values / singular_values[0] - 1) ** 2).sum(), rel=1e-4)


@pytest.mark.parametrize("cls", [CP, RESCAL])
def test_relation_matrix_reproduces_pykeen_model_score(cls):
    factory = create_random_factory()
    model = cls(triples_factory=factory, embedding_dim=4, random_seed=0).eval()
    head, tail = (model.entity_representations[i]()[entity].flatten() for i, entity in ((0, 3), (-1, 4)))
    assert_close(
        head @ api.relation_matrix(model, "r1", factory) @ tail, model.predict_hrt(torch.tensor([[3, 1, 4]]))[0, 0]
    )


def test_unibi_learns_identity_relations():
    dataset = api.add_identity_relations("UMLS")
    assert dataset.training.num_triples == 5216 + 2 * 135
    overrides = {
        "model_kwargs": {"embedding_dim": 8, "gamma": 10},
        "regularizer_kwargs": {"weight": 0},
        "stopper": None,
        "stopper_kwargs": None,
    }
    overrides |= {
        "optimizer_kwargs": {"lr": 0.03, "weight_decay": 0},
        "training_loop_kwargs": {"relation_prediction": 0},
        "training_kwargs": {"num_epochs": 40, "batch_size": 1000},
    }
    model = pipeline(**api.recipe("UniBi", dataset, **overrides), random_seed=0, use_tqdm=False).model
    error, other_imbalances = api.identity_error(model), api.relation_spectra(model).imbalance[:-2]
    # An untrained model has an imbalance of 0.93 times the median, and a difference of 1.5.
    assert error["imbalance"] < 0.05 * other_imbalances.median() and error["difference"] < 0.1


@pytest.mark.parametrize("relation", ["r1", "^r1"])
def test_step_applies_novelty_bias_in_both_directions(relation):
    model = create_random_model("poincare", create_random_factory(triples=25), novelty=50.0, diffusion="noise")
    query, column = ((None, "r1", "e3"), "head") if relation.startswith("^") else (("e3", "r1"), "tail")
    top_answer = api.predict(model, *query, k=1, include_known=True)
    step = api.sample_trajectories(model, "e3", relation, noise=0, samples=30, allow_stay=True).steps
    assert set(step.entity) == {top_answer[column][0]}
    assert step.score[0] == pytest.approx(top_answer.score[0], abs=1e-3)
