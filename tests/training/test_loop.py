import json
import math
import shutil
import time
from pathlib import Path

import pytest
import torch
from oracles import MANIFOLDS, assert_close, create_random_factory
from pykeen.hpo import hpo_pipeline
from pykeen.pipeline import pipeline
from pykeen.training.callbacks import TrainingCallback
from pykeen.training.training_loop import CheckpointMismatchError, NonFiniteLossError

from pykeen_itoe_unibi import FastRankBasedEvaluator, OneVsAllTrainingLoop, UniBi
from pykeen_itoe_unibi.migrations.checkpoints import migrate_checkpoint, read_format_1_settings
from pykeen_itoe_unibi.recipes import merge_settings
from pykeen_itoe_unibi.training.objective import Objective
from pykeen_itoe_unibi.training.optimizers import RowAdam
from pykeen_itoe_unibi.utils.files import read_tree

SETTINGS = {
    "training": create_random_factory(40, 3, 300),
    "validation": create_random_factory(40, 3, 40, inverse=False, seed=1),
    "testing": create_random_factory(40, 3, 10, inverse=False, seed=2),
    "model": "ItoE",
    "model_kwargs": {"embedding_dim": 8},
    "optimizer_kwargs": {"lr": 0.05},
    "training_loop": "OneVsAll",
    "training_loop_kwargs": {"num_candidates": 10},
    "training_kwargs": {"num_epochs": 6, "batch_size": 200},
    "evaluator": "FastRankBased",
    "random_seed": 0,
    "use_tqdm": False,
    "device": "cpu",
}


def run_pipeline(**overrides):
    return pipeline(**merge_settings(SETTINGS, overrides))


class LearningRateRecorder(TrainingCallback):
    def __init__(self):
        super().__init__()
        self.learning_rates = []

    def post_batch(self, **_):
        self.learning_rates.append(self.optimizer.param_groups[0]["lr"])


class InterruptCallback(TrainingCallback):
    def on_batch(self, epoch, **_):
        if epoch == 4:
            raise KeyboardInterrupt


@pytest.mark.parametrize("uses_resume_file", [False, True])
def test_resumed_run_matches_uninterrupted_run(uses_resume_file, tmp_path):
    overrides = {
        "model_kwargs": {"diffusion": "noise"},
        "lr_scheduler": "MultiStepLR",
        "lr_scheduler_kwargs": {"milestones": [2, 5]},
        "stopper": "early",
        "stopper_kwargs": {"frequency": 2, "patience": 9, "metric": "mrr"},
        "training_loop_kwargs": {"row_updates": True, "smooth_start": 0.5, "smoothing": True},
    }
    expected = run_pipeline(**overrides)
    if uses_resume_file:
        overrides = merge_settings(overrides, {"training_loop_kwargs": {"resume_file": tmp_path / "run.safetensors"}})
    else:
        overrides["training_kwargs"] = {
            "checkpoint_name": "run.pt",
            "checkpoint_directory": tmp_path,
            "checkpoint_frequency": 0,
        }
    with pytest.raises(KeyboardInterrupt):
        run_pipeline(**merge_settings(overrides, {"training_kwargs": {"callbacks": InterruptCallback()}}))
    with pytest.raises(CheckpointMismatchError, match="model"):
        run_pipeline(**merge_settings(overrides, {"model_kwargs": {"manifold": "sphere"}}))
    resumed = run_pipeline(**overrides)
    assert (resumed.losses, resumed.stopper.results) == (expected.losses, expected.stopper.results)
    assert_close(resumed.model.state_dict(), expected.model.state_dict(), 0)


@pytest.mark.parametrize("model", ["RESCAL", "RGCN"])
def test_pykeen_models_resume_without_a_seed_but_not_with_a_different_seed(model, tmp_path):
    overrides = {
        "model": model,
        "training": create_random_factory(40, 3, 300, inverse=False),
        "training_kwargs": {"sub_batch_size": 70},
    }
    overrides |= {"stopper": "early", "stopper_kwargs": {"frequency": 2, "patience": 9}, "evaluator": "RankBased"}
    expected = run_pipeline(**overrides, training_loop_kwargs={"num_candidates": None})
    overrides["training_loop_kwargs"] = {"num_candidates": None, "resume_file": tmp_path / "run.safetensors"}
    with pytest.raises(KeyboardInterrupt):
        run_pipeline(**merge_settings(overrides, {"training_kwargs": {"callbacks": InterruptCallback()}}))
    with pytest.raises(CheckpointMismatchError, match="random_seed"):
        run_pipeline(**overrides, random_seed=1)
    assert run_pipeline(**overrides, random_seed=None).losses == expected.losses


@pytest.mark.parametrize("model", ["itoe", "unibi"])
def test_format_1_checkpoint_resumes(model, tmp_path):
    directory = Path(__file__).parents[1] / "fixtures" / "checkpoint-1" / model
    file = Path(shutil.copy(directory / "checkpoint.safetensors", tmp_path))
    stored_losses, config = read_tree(file, "checkpoint")["loss"], json.loads((directory / "config.json").read_text())
    losses = pipeline(
        **merge_settings(config["pipeline"], {"training_loop_kwargs": {"resume_file": file}}), device="cpu"
    ).losses
    assert 0 < len(stored_losses) < len(losses) == 6
    assert losses[: len(stored_losses)] == stored_losses and losses[len(stored_losses)] < stored_losses[-1]


@pytest.mark.parametrize("model", ["itoe", "unibi"])
def test_format_2_checkpoint_is_not_migrated(model):
    file = Path(__file__).parents[1] / "fixtures" / "checkpoint-2" / model / "checkpoint.safetensors"
    state = read_tree(file, "checkpoint")
    assert migrate_checkpoint(state)["setup"] == state["setup"]
    assert read_format_1_settings(file, state["setup"]["model"].partition("(")[0]) == {}


def test_loop_reuses_the_index_of_the_model_graph_and_its_batches():
    factory, loaders = SETTINGS["training"], []

    class LoaderRecorder(TrainingCallback):
        def post_epoch(self, **_):
            for source in (factory, factory, SETTINGS["validation"]):
                loaders.append(self.training_loop._create_training_data_loader(source, batch_size=200))

    model = UniBi(triples_factory=factory, embedding_dim=8)
    OneVsAllTrainingLoop(model=model, triples_factory=factory).train(factory, 1, 200, callbacks=LoaderRecorder())
    assert loaders[0] is loaders[1] and loaders[0].graph is model.graph
    assert loaders[2].graph.triples is SETTINGS["validation"].mapped_triples


def test_new_loop_continues_from_the_model_weights_for_max_steps():
    first, recorder, finished = run_pipeline(), LearningRateRecorder(), []
    first.model.finalize_training = lambda: finished.append(len(recorder.learning_rates))
    loop = OneVsAllTrainingLoop(model=first.model, triples_factory=SETTINGS["training"], num_candidates=10, max_steps=4)
    losses = loop.train(SETTINGS["training"], 99, 200, continue_training=True, callbacks=recorder)
    assert recorder.learning_rates == pytest.approx([0.001, 0.00075, 0.0005, 0.00025]) and finished == [4]
    assert len(losses) == 2 and losses[0] < first.losses[-3]


def test_out_of_memory_splits_the_batch(monkeypatch):
    overrides = {"optimizer": "SGD", "regularizer": "DURA", "model_kwargs": {"init_scale": 0.3}}
    expected, call = run_pipeline(**overrides), Objective.__call__

    def call_with_memory_limit(self, batch):
        loss = call(self, batch)
        if len(batch.heads) > 30:
            loss.backward()
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss

    monkeypatch.setattr(Objective, "__call__", call_with_memory_limit)
    assert_close(run_pipeline(**overrides).model.state_dict(), expected.model.state_dict(), 1e-5)


def test_clipping_callback_disables_sparse_updates():
    clipping = {"callbacks": "GradientNormClipping", "callbacks_kwargs": {"max_norm": 1e-30}}
    result = run_pipeline(training_loop_kwargs={"row_updates": True}, training_kwargs=clipping)
    assert result.model.get_entity_rows()[0].std().item() == pytest.approx(0.01, rel=0.2)


def test_validation_loss_excludes_regularization():
    def get_validation_loss(weight):
        callback_kwargs = {
            "callbacks": "EvaluationLoss",
            "callbacks_kwargs": {"triples_factory": create_random_factory(40, 3, 40, seed=1)},
        }
        overrides = {"regularizer": "DURA", "regularizer_kwargs": {"weight": weight}, "optimizer_kwargs": {"lr": 0}}
        result = run_pipeline(model="UniBi", training_kwargs=callback_kwargs, result_tracker="python", **overrides)
        return result.training_loop.result_tracker.trackers[0].metrics[6]["validation.loss"]

    # With lr=0 the model stays untrained, so its loss is not below that of uniform scores for the 40 entities.
    assert get_validation_loss(100) == get_validation_loss(0) >= math.log(40)


def test_hpo_replaces_the_default_margin_loss():
    fixed = {name: x for name, x in SETTINGS.items() if name not in ("random_seed", "use_tqdm")}
    # The study evaluates on the training triples. An untrained model has an MRR of about .12 on them.
    fixed |= {"model": "DistMult", "validation": SETTINGS["training"], "metric": "mrr", "regularizer": "No"}
    fixed["training_kwargs"] = {"num_epochs": 20, "batch_size": 200}
    assert hpo_pipeline(**fixed, n_trials=1).study.best_value > 0.22


def test_progress_bar_is_disabled_without_a_terminal(capsys):
    run_pipeline(use_tqdm=None)
    assert "Training" not in capsys.readouterr().err


@pytest.mark.parametrize("patience", [1, 99])
def test_best_validation_weights_are_restored(patience):
    stopper_options = {"frequency": 1, "patience": patience, "metric": "mrr"}
    result = run_pipeline(stopper="early", stopper_kwargs=stopper_options, training_kwargs={"num_epochs": 10})
    filters = {"additional_filter_triples": SETTINGS["training"].mapped_triples, "use_tqdm": False}
    metrics = FastRankBasedEvaluator().evaluate(result.model, SETTINGS["validation"].mapped_triples, **filters)
    assert result.stopper.stopped == (patience == 1)
    assert metrics.get_metric("mrr") == max(result.stopper.results) != result.stopper.results[-1]


def test_divergence_error_names_the_epoch_and_a_remedy():
    with pytest.raises(NonFiniteLossError, match=r"epoch \d.*lower learning rate"):
        run_pipeline(model_kwargs={"manifold": "euclidean"}, optimizer="SGD", optimizer_kwargs={"lr": 1e12})


@pytest.mark.parametrize("manifold", MANIFOLDS)
@pytest.mark.parametrize("model_kwargs", [{}, {"linear_drift": "none", "diffusion": "noise"}])
def test_high_learning_rate_keeps_parameters_finite(manifold, model_kwargs):
    result = run_pipeline(model_kwargs={"manifold": manifold, **model_kwargs}, optimizer_kwargs={"lr": 10.0})
    assert all(p.isfinite().all() for p in result.model.parameters())


def test_duplicate_sparse_rows_take_one_step_with_the_summed_gradient():
    def train_table(convert):
        table, generator = torch.nn.Parameter(torch.ones(6, 3)), torch.Generator().manual_seed(0)
        optimizer = RowAdam([table], lr=0.1, fused=True)
        for rows in ([4, 1, 4, 4, 0], [1, 1, 4, 0, 0]):
            values = torch.randn(5, 3, generator=generator)
            table.grad = convert(torch.sparse_coo_tensor([rows], values, table.shape, check_invariants=True))
            optimizer.step()
        return table.detach()

    assert torch.allclose(train_table(lambda x: x), train_table(torch.Tensor.to_dense), atol=1e-6)


def test_sparse_updates_match_adam_on_the_first_step_and_skip_other_rows():
    overrides = {"model": "UniBi", "training_kwargs": {"num_epochs": 1, "batch_size": 1000}}
    sparse_model, dense_model = (
        run_pipeline(**overrides, training_loop_kwargs={"row_updates": x}).model for x in (True, False)
    )
    assert_close(sparse_model.state_dict(), dense_model.state_dict(), 1e-5)

    class ChangedRowCounter(TrainingCallback):
        counts = []

        def pre_batch(self, **_):
            table = self.model.get_entity_rows()[0].detach().clone()
            self.counts.append(int((table != getattr(self, "last", table)).any(1).sum()))
            self.last = table

    sparse = {"row_updates": True, "num_candidates": 2}
    run_pipeline(
        training_loop_kwargs=sparse,
        training_kwargs={"num_epochs": 1, "batch_size": 4, "callbacks": ChangedRowCounter()},
    )
    assert 0 < max(ChangedRowCounter.counts) <= 4 + 4 + 2 + 2


def test_learning_rate_decays_per_step_and_tracker_logs_each_epoch(tmp_path):
    recorder = LearningRateRecorder()
    tracking = {"result_tracker": "csv", "result_tracker_kwargs": {"path": tmp_path / "log.csv"}}
    run_pipeline(training_kwargs={"callbacks": recorder}, **tracking)
    assert recorder.learning_rates == pytest.approx(
        torch.linspace(0.05, 0, len(recorder.learning_rates) + 1)[:-1].tolist()
    )
    assert (tmp_path / "log.csv").read_text().count(",loss,") == 6


def test_validation_computes_other_metrics_only_for_a_tracker(tmp_path):
    stopper_options = {"stopper": "early", "stopper_kwargs": {"metric": "hits@3", "frequency": 2}}
    tracked = run_pipeline(
        **stopper_options, result_tracker="csv", result_tracker_kwargs={"path": tmp_path / "log.csv"}
    )
    assert (tmp_path / "log.csv").read_text().count("validation.both.realistic.hits_at_10,") == 3
    untracked = run_pipeline(**stopper_options)
    assert untracked.stopper.results == tracked.stopper.results
    assert untracked.metric_results.data.keys() == tracked.metric_results.data.keys()


def test_timeout_ends_training_with_a_validation():
    result = run_pipeline(training_loop_kwargs={"max_seconds": 1e-6}, stopper="early")
    assert len(result.losses) == len(result.stopper.results) == 1


def test_time_limit_reserves_time_for_the_final_validation(monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def advance_clock(*_):
        clock[0] += 10

    stopper_options = {"frequency": 1, "patience": 9, "result_callbacks": [advance_clock]}
    run_pipeline(training_loop_kwargs={"max_seconds": 35}, stopper="early", stopper_kwargs=stopper_options)
    assert clock == [30]


@pytest.mark.parametrize(
    "step_seconds, max_seconds, elapsed, estimate",
    [(10, 45, 40, "20 seconds."), (10, None, 180, "3 minutes, plus validation."), (0.5, None, 9, None)],
)
def test_long_run_logs_an_estimate_and_stays_within_the_time_limit(
    step_seconds, max_seconds, elapsed, estimate, monkeypatch, caplog
):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    class SlowCallback(TrainingCallback):
        def pre_batch(self, **_):
            clock[0] += step_seconds

    caplog.set_level("INFO", "pykeen_itoe_unibi")
    result = run_pipeline(
        training_loop_kwargs={"max_seconds": max_seconds}, training_kwargs={"callbacks": SlowCallback()}
    )
    assert clock == [elapsed] and result.training_loop.timed_out == bool(max_seconds)
    estimates = [x.removeprefix("Training will take about ") for x in caplog.messages if "will take" in x]
    assert estimates == [estimate] * bool(estimate)


@pytest.mark.parametrize(
    "overrides, cause",
    [
        ({"loss": "NSSA"}, "CrossEntropy"),
        ({"training_loop_kwargs": {"num_candidates": 0}}, "num_candidates"),
        ({"training_loop_kwargs": {"precision": "bfloat16"}}, "bfloat16"),
        ({"training_kwargs": {"label_smoothing": 0.1}}, "label_smoothing"),
    ],
)
def test_invalid_option_is_named_in_the_error(overrides, cause):
    with pytest.raises(ValueError, match=cause):
        run_pipeline(**overrides)
