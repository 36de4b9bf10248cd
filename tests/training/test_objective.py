import numpy as np
import pytest
import torch
from oracles import (
    VARIANTS,
    assert_close,
    compute_all_scores,
    compute_gradients,
    compute_unibi_factors,
    create_random_factory,
    create_random_model,
)
from pykeen.models import DistMult
from pykeen.nn import Embedding
from pykeen.training.callbacks import TrainingCallback
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot, softplus

from pykeen_itoe_unibi import DURARegularizer, N3Regularizer, OneVsAllTrainingLoop, UniBi
from pykeen_itoe_unibi.training import losses as loss_module
from pykeen_itoe_unibi.training.batches import CandidateDistribution


def run_sgd_step(model, factory, sub_batch_size=None, **options):
    """Return the loss and the gradients of a full-batch SGD step with lr=1, from the change of the parameters."""
    before = [p.detach().clone() for p in model.parameters()]
    options = {"precision": "float32", "optimizer": "SGD", "optimizer_kwargs": {"lr": 1.0}} | options
    loop = OneVsAllTrainingLoop(model=model, triples_factory=factory, **options)
    (loss,) = loop.train(factory, 1, 10_000, sub_batch_size=sub_batch_size, continue_training=True)
    return torch.tensor(loss), [old - new.detach() for old, new in zip(before, model.parameters(), strict=True)]


def add_inverse_triples(factory):
    """Return the heads, directions and tails, each of shape (2 * num_triples,)."""
    h, r, t = factory.mapped_triples.T
    return torch.cat([h, t]), torch.cat([2 * r, 2 * r + 1]), torch.cat([t, h])


def assert_step_matches(model, expected, factory=None, tolerance=1e-4, **options):
    expected_output = expected.detach(), compute_gradients(expected, model)
    assert_close(run_sgd_step(model, factory or model.triples_factory, **options), expected_output, tolerance)


@pytest.mark.parametrize("loss", ["CrossEntropy", "Softplus"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_tiled_loss_matches_the_dense_loss(variant, loss, monkeypatch):
    monkeypatch.setattr(loss_module, "_CPU_TILE_SIZE", 64)  # several tiles
    model = create_random_model(variant, loss=loss)
    h, r, t = add_inverse_triples(model.triples_factory)
    scores = compute_all_scores(model)[h, r]
    logistic = softplus(scores * (1 - 2 * one_hot(t, 13))).sum(1).mean()
    assert_step_matches(model, cross_entropy(scores, t) if loss == "CrossEntropy" else logistic)


@pytest.mark.parametrize("variant", ["O3", "sphere"])
def test_without_inverse_triples_heads_are_predicted_directly(variant):
    model = create_random_model(variant, create_random_factory(inverse=False))
    (h, r, t), dense = model.triples_factory.mapped_triples.T, compute_all_scores(model)
    assert_step_matches(model, (cross_entropy(dense[h, r], t) + cross_entropy(dense[:, r, t].T, h)) / 2)


def test_dura_frequency_weights_and_relation_prediction():
    model = create_random_model("O3", regularizer=DURARegularizer(0.5, head=1, tail=2, image=3, preimage=4))
    (h, r, t), dense, (entities, matrices) = (
        add_inverse_triples(model.triples_factory),
        compute_all_scores(model),
        compute_unibi_factors(model),
    )
    weights = 0.1 + 0.9 * t.bincount().double() / t.bincount().max()
    dura = 3 + 3 * (entities[h, None] @ matrices[r]).square().sum() / len(h)
    dura = dura + 4 * (matrices[r] @ entities[t, :, None]).square().sum() / len(h)
    expected = cross_entropy(dense[h, r], t, weights) + 0.5 * dura + 2 * cross_entropy(dense[h, :, t], r)
    assert_step_matches(model, expected, frequency_weighting=0.9, relation_prediction=2, tails_per_query=1)


@pytest.mark.parametrize("regularizer", [N3Regularizer, DURARegularizer])
def test_pykeen_model_has_the_same_objective(regularizer):
    factory, options = create_random_factory(), {"entity_constrainer": None, "loss": "CrossEntropy", "random_seed": 0}
    model = DistMult(triples_factory=factory, embedding_dim=6, regularizer=regularizer(0.1), **options)
    h, r, t = add_inverse_triples(factory)
    entities, relations = (
        next(x[0].parameters()) for x in (model.entity_representations, model.relation_representations)
    )
    head, relation, tail = entities[h], relations[r], entities[t]
    cubes = torch.cat([head, relation, tail]).abs().pow(3).sum()
    squares = torch.cat([head, tail, head * relation, tail * relation]).square().sum()
    penalty = (cubes if regularizer is N3Regularizer else squares) / len(h)
    assert_step_matches(model, cross_entropy(head * relation @ entities.T, t) + 0.1 * penalty, factory)


def test_self_margin_skips_relations_with_self_loops():
    model = create_random_model("poincare", create_random_factory(triples=10))
    h, r, t = add_inverse_triples(model.triples_factory)
    margins = 3.0 * torch.eye(13).unsqueeze(1).repeat(1, 6, 1)
    margins[:, r[h == t]] = 0
    assert 0 < margins.sum() < 3 * 13 * 6
    assert_step_matches(model, cross_entropy((compute_all_scores(model) + margins)[h, r], t), self_margin=3)


@pytest.mark.parametrize("sub_batch_size", [None, 7])
def test_pos_weight_and_sum_reduction_are_applied(sub_batch_size):
    model = create_random_model("O2", loss="BCEWithLogits", loss_kwargs={"pos_weight": 3.0, "reduction": "sum"})
    h, r, t = add_inverse_triples(model.triples_factory)
    options = {"pos_weight": torch.tensor(3.0), "reduction": "sum"}
    expected = binary_cross_entropy_with_logits(compute_all_scores(model)[h, r], one_hot(t, 13).double(), **options)
    assert_step_matches(model, expected, sub_batch_size=sub_batch_size)


@pytest.mark.parametrize("embedding_kwargs", [{"normalizer": torch.tanh}, {"trainable": False}])
def test_custom_entity_representations_are_called(embedding_kwargs):
    model = create_random_model("O2")
    table = model.entity_representations[0] = Embedding(max_id=13, shape=8, initializer="normal", **embedding_kwargs)
    h, r, t = add_inverse_triples(model.triples_factory)
    entities, matrices = torch.nn.functional.normalize(table().double()), compute_unibi_factors(model)[1]
    expected = cross_entropy(3 * (entities[h, None] @ matrices[r]).squeeze(1) @ entities.T, t)
    expected_gradients = torch.autograd.grad(expected, list(model.get_grad_params()))
    loss, actual = run_sgd_step(model, model.triples_factory)
    assert_close((loss, [x for x in actual if x.any()]), (expected.detach(), list(expected_gradients)))


@pytest.mark.parametrize(("variant", "num_hard_negatives"), [("O2", 0), ("hyperboloid", 0), ("hyperboloid", 3)])
def test_sampled_and_padded_batches_match_the_corrected_softmax(variant, num_hard_negatives):
    model, seen_triples, padding = create_random_model(variant, regularizer=N3Regularizer(0.1)), [], []
    h, r, t = add_inverse_triples(model.triples_factory)
    probabilities = 5 * (0.5 * t.bincount() / len(t) + 0.5 / 13)

    class CompareWithDenseLoss(TrainingCallback):
        def on_batch(self, batch, batch_loss, **_):
            is_positive = batch.mean_weights > 0
            rows, tails = batch.rows[is_positive], batch.tails[is_positive]
            heads, relations = batch.heads[rows], batch.directions[rows]
            counts = torch.zeros(len(rows), 13, dtype=torch.double)
            counts[:, batch.candidates] = 2 / probabilities[batch.candidates].double()
            is_hard_negative = batch.slots >= batch.slot_offsets.shape[1] - 1 - num_hard_negatives
            for i, row in enumerate(rows):
                counts[i, batch.tails[(batch.rows == row) & (is_positive | is_hard_negative)]] = counts[i, heads[i]] = 1
            penalty = model.regularizer.compute_penalty(
                model.score_with_factors(torch.stack([heads, relations, tails], 1))[1]
            )
            expected = cross_entropy(compute_all_scores(model)[heads, relations] + counts.log(), tails) + 0.1 * penalty
            actual = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
            assert_close((torch.tensor(batch_loss), actual), (expected.detach(), compute_gradients(expected, model)))
            seen_triples.extend(zip(heads.tolist(), relations.tolist(), tails.tolist(), strict=True))
            padding.append(int((~is_positive & ~is_hard_negative).sum()))

    options = {
        "num_candidates": 5,
        "near_candidates": num_hard_negatives or None,
        "negative_weight": 2,
        "precision": "float32",
    }
    loop = OneVsAllTrainingLoop(model=model, triples_factory=model.triples_factory, **options)
    loop.train(model.triples_factory, 1, 40, callbacks=CompareWithDenseLoss(), continue_training=True)
    assert sorted(seen_triples) == sorted(zip(h.tolist(), r.tolist(), t.tolist(), strict=True))
    assert 0 < max(padding) <= 2


def test_high_dimensional_embeddings_match_the_dense_loss():
    model = UniBi(
        triples_factory=(factory := create_random_factory()), embedding_dim=72, init_scale=0.3, gamma=3, random_seed=0
    )
    h, r, t = add_inverse_triples(factory)
    assert_step_matches(model, cross_entropy(compute_all_scores(model)[h, r], t), factory)


def test_bfloat16_matches_within_its_precision():
    model = create_random_model("O2")
    h, r, t = add_inverse_triples(model.triples_factory)
    assert_step_matches(model, cross_entropy(compute_all_scores(model)[h, r], t), tolerance=3e-3, precision="bfloat16")


@pytest.mark.parametrize("candidates", [None, 5])
def test_gpu_alignment_padding_does_not_change_the_step(candidates, monkeypatch):
    def run_step():
        model = UniBi(triples_factory=create_random_factory(), embedding_dim=6, init_scale=0.3, random_seed=0)
        return run_sgd_step(model, create_random_factory(), num_candidates=candidates)

    unpadded = run_step()
    monkeypatch.setattr(loss_module, "_needs_alignment", lambda *_: True)
    assert_close(run_step(), unpadded, 1e-6)


def test_the_sampled_logistic_loss_is_unbiased():
    exact = run_sgd_step(model := create_random_model("O2", loss="Softplus"), model.triples_factory)[0]
    losses = []
    for seed in range(60):
        model = create_random_model("O2", loss="Softplus")
        torch.manual_seed(seed)
        losses.append(run_sgd_step(model, model.triples_factory, num_candidates=6)[0])
    assert np.std(losses) > 0 and abs(np.mean(losses) - exact) < 3.5 * np.std(losses) / 60**0.5


def test_samples_are_distinct_and_importance_weights_are_unbiased():
    distribution = CandidateDistribution(np.arange(1, 31) ** 3, 12, 0.8, torch.device("cpu"))
    entities, log_weights = distribution.create_sampler(np.random.default_rng(0))(4000)
    assert entities.shape[1] == 12 and (entities.diff() > 0).all()
    assert_close(entities.flatten().bincount(log_weights.exp().flatten()) / 4000, torch.ones(30), 0.08)
