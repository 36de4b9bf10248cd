import pytest
import torch
from oracles import assert_close, compute_gradients, create_random_factory, create_random_model
from pykeen.pipeline import pipeline
from pykeen.training.callbacks import GradientNormClippingTrainingCallback, TrainingCallback
from short_runs import CONFIGS, train_briefly

import pykeen_itoe_unibi as api

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("variant", ["O3", "sphere", "hyperboloid"])
def test_stored_model_predicts_equally_on_cpu_and_gpu(variant, tmp_path):
    api.save(model := create_random_model(variant), tmp_path)
    cuda_model, test = api.load(tmp_path, "cuda"), create_random_factory(seed=1).mapped_triples
    assert_close(*(torch.tensor(api.predict(x, "e1", "r0").score.to_numpy()) for x in (cuda_model, model)))
    assert api.evaluate(cuda_model, test) == pytest.approx(api.evaluate(model, test), abs=0.01)


@pytest.mark.parametrize("variant", ["O3", "matrix", "paper-sphere"])
def test_step_is_equal_on_cpu_and_gpu(variant):
    def train_on_device(device):
        model = create_random_model(variant, regularizer="DURA").to(device)
        options = {"optimizer": "SGD", "optimizer_kwargs": {"lr": 0.1}, "precision": "float32"}
        loop = api.OneVsAllTrainingLoop(model=model, triples_factory=create_random_factory(), **options)
        loop.train(create_random_factory(), 1, 1000, continue_training=True)
        return model.cpu().state_dict()

    assert_close(train_on_device("cuda"), train_on_device("cpu"))


@pytest.fixture
def replays(monkeypatch):
    """Record one entry for each replay of a CUDA graph."""
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(1) or replay(graph))
    return calls


@pytest.mark.parametrize("config", CONFIGS)
def test_replay_matches_eager_with_scheduler_and_clipping(config, replays, caplog):
    overrides = {"lr_scheduler": "ExponentialLR", "lr_scheduler_kwargs": {"gamma": 0.5}, "device": "cuda"}
    overrides["callbacks"] = GradientNormClippingTrainingCallback(0.5)
    assert_close(train_briefly(config, **overrides), train_briefly(config, replay=False, **overrides), 1e-3)
    assert len(replays) >= 12 + 11 and "Disabling" not in caplog.text


@pytest.mark.parametrize("variant", ["O3", "matrix"])
def test_sparse_updates_are_replayed_and_match_the_cpu(variant, replays, caplog):
    def train_on_device(device):
        model = create_random_model(variant, regularizer="DURA").to(device)
        options = {"num_candidates": 3, "row_updates": True, "precision": "float32"}
        options["optimizer_kwargs"] = {"lr": 0.02, "eps": 1e-3}
        torch.manual_seed(0)
        api.OneVsAllTrainingLoop(model=model, triples_factory=create_random_factory(), **options).train(
            create_random_factory(), 1, 10, continue_training=True
        )
        return model.cpu().state_dict()

    assert_close(train_on_device("cuda"), train_on_device("cpu"), 1e-3)
    assert len(replays) > 10 and "Disabling" not in caplog.text


def test_reranker_training_is_replayed_and_improves_mrr(replays):
    arguments = api.recipe("UniBi", "Kinships", training_kwargs={"num_epochs": 2})
    model, test = pipeline(**arguments, device="cuda", random_seed=0).model, arguments["dataset"].testing
    before, num_replays = api.evaluate(model, test)["mrr"], len(replays)
    api.calibrate(model, evidence=True)
    assert len(replays) > num_replays + 100 and api.evaluate(model, test)["mrr"] > before + 0.05


def test_compiled_step_matches_eager(caplog):
    assert_close(
        train_briefly("paper ItoE", "cuda", compile=True), train_briefly("paper ItoE", "cuda", replay=False), 1e-3
    )
    assert "Disabling" not in caplog.text


@pytest.mark.parametrize("variant", ["O2", "hyperboloid"])
def test_torch_compile_preserves_gradients_of_in_place_functions(variant):
    model, triples = create_random_model(variant).cuda().train(), create_random_factory().mapped_triples.cuda()

    def compute_total_score():
        return model.score_with_factors(triples)[0].sum()

    assert_close(
        compute_gradients(torch.compile(compute_total_score, backend="aot_eager")(), model),
        compute_gradients(compute_total_score(), model),
    )


def test_host_synchronization_falls_back_to_eager(replays, monkeypatch, caplog):
    monkeypatch.setattr(api.ItoE, "post_forward_pass", lambda model: next(model.parameters()).sum().item())
    assert_close(train_briefly("paper ItoE", "cuda"), train_briefly("paper ItoE", "cuda", replay=False), 1e-3)
    assert not replays and "Disabling replay" in caplog.text


def test_callback_that_changes_the_step_is_detected(caplog):
    class DoubleGamma(TrainingCallback):
        def post_epoch(self, **_):
            self.model.interaction.gamma *= 2

    overrides = {"device": "cuda", "callbacks": DoubleGamma()}
    assert_close(
        train_briefly("exact UniBi", **overrides), train_briefly("exact UniBi", replay=False, **overrides), 1e-3
    )
    assert "differs from the eager step" in caplog.text


def test_resumed_run_matches_uninterrupted_run_up_to_rounding(tmp_path):
    class InterruptCallback(TrainingCallback):
        def on_batch(self, epoch, **_):
            if epoch == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_briefly("paper ItoE", "cuda", InterruptCallback(), resume_file=tmp_path / "run.safetensors")
    resumed = train_briefly("paper ItoE", "cuda", resume_file=tmp_path / "run.safetensors")
    assert_close(resumed, train_briefly("paper ItoE", "cuda"), 1e-3)


@pytest.mark.parametrize("model", ["UniBi", "ItoE"])
@pytest.mark.parametrize("candidates", [None, 64])
def test_recipe_is_replayed_and_reaches_minimum_mrr(model, candidates, replays, caplog):
    overrides = {"training_kwargs": {"num_epochs": 10}, "training_loop_kwargs": {"num_candidates": candidates}}
    result = pipeline(**api.recipe(model, "UMLS", **overrides), device="cuda", random_seed=0)
    assert result.get_metric("mrr") > 0.6 and len(replays) > 300 and "Disabling" not in caplog.text
