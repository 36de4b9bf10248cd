"""The models in PyKEEN's training loops, prediction functions and hyperparameter optimization."""

import json
import subprocess
import sys
import time

import optuna
import pytest
import torch
from click.testing import CliRunner
from oracles import assert_close, create_random_factory, create_random_model
from pykeen import predict
from pykeen.cli import main
from pykeen.hpo import hpo_pipeline
from pykeen.models import ERModel
from pykeen.pipeline import pipeline, pipeline_from_path
from pykeen.sampling import negative_sampler_resolver

PIPELINE_KWARGS = {"random_seed": 0, "use_tqdm": False, "device": "cpu", "evaluator": "FastRankBased"}
parametrize_models = pytest.mark.parametrize("model", ["ItoE", "UniBi"])


@pytest.mark.parametrize("model, baseline", [("ItôE", "MuRE"), ("UniBi", "ComplEx")])
def test_default_model_is_at_least_as_accurate_as_baseline(model, baseline):
    model_mrr, baseline_mrr = (
        pipeline(model=name, dataset="UMLS", **PIPELINE_KWARGS).get_metric("mrr") for name in (model, baseline)
    )
    assert model_mrr >= baseline_mrr
    assert model_mrr > 0.5  # untrained, ItôE has an MRR of 0.07 and UniBi of 0.05; the ComplEx baseline reaches 0.06


@parametrize_models
@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("loop", [*sorted(negative_sampler_resolver.lookup_dict), "LCWA"])
def test_pykeen_training_loops_reduce_loss(model, loop, inverse):
    result = pipeline(
        training=create_random_factory(30, 3, 200, inverse),
        testing=create_random_factory(30, 3, 5, False),
        model=model,
        model_kwargs={"embedding_dim": 8},
        regularizer="N3" if model == "ItoE" else "DURA",
        regularizer_kwargs={"weight": 0.001},
        optimizer_kwargs={"lr": 0.005},
        training_loop_kwargs={"automatic_memory_optimization": False},
        training_kwargs={"num_epochs": 3, "batch_size": 64},
        **({"training_loop": "LCWA", "loss": "CrossEntropy"} if loop == "LCWA" else {"negative_sampler": loop}),
        **PIPELINE_KWARGS,
    )
    assert result.losses[-1] < result.losses[0]


@pytest.mark.parametrize(
    "name, options", [("itoe", {"embedding_dim": 8, "drift_width": 8, "diffusion_width": 8}), ("unibi", {})]
)
def test_interaction_works_in_ermodel(name, options):
    shapes = {"embedding_dim": 8}
    model = ERModel(
        triples_factory=create_random_factory(inverse=False),
        interaction=name,
        interaction_kwargs=options,
        entity_representations_kwargs=shapes if name == "unibi" else [{"shape": s} for s in (8, (), ())],
        relation_representations_kwargs=[shapes] * 3
        if name == "unibi"
        else [{"shape": s} for s in (8, (8, 8), (), 8, 8, 8)],
        random_seed=0,
    ).eval()
    triples = create_random_factory().mapped_triples
    expected = model.score_hrt(triples)
    assert_close(model.score_t(triples[:, :2]).gather(1, triples[:, 2:]), expected, 1e-3)
    assert_close(model.score_h(triples[:, 1:]).gather(1, triples[:, :1]), expected, 1e-3)
    assert_close(model.score_r(triples[:, 0::2]).gather(1, triples[:, 1:2]), expected, 1e-3)
    result = pipeline(
        dataset="UMLS",
        interaction=name,
        interaction_kwargs=options,
        dimensions=8,
        loss="CrossEntropy",
        optimizer_kwargs={"lr": 0.3},
        training_loop="LCWA",
        training_loop_kwargs={"automatic_memory_optimization": False},
        training_kwargs={"num_epochs": 5, "batch_size": 32},
        **PIPELINE_KWARGS,
    )
    assert result.get_metric("mrr") > 0.15  # untrained, both interactions have an MRR of 0.06


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("variant", ["O2", "poincare"])
def test_pykeen_predictions_match_scores_by_label(variant, inverse):
    model = create_random_model(variant, create_random_factory(inverse=inverse))
    arguments = {"model": model, "triples_factory": model.triples_factory}
    tails = predict.predict_target(**arguments, head="e1", relation="r2").df.set_index("tail_label").score
    heads = predict.predict_target(**arguments, relation="r2", tail="e4").df.set_index("head_label").score
    assert tails["e4"] == pytest.approx(model.score_hrt(torch.tensor([[1, 4 if inverse else 2, 4]])).item(), abs=1e-4)
    assert heads["e1"] == pytest.approx(
        model.score_hrt(torch.tensor([[4, 5, 1] if inverse else [1, 2, 4]])).item(), abs=1e-4
    )
    assert len(predict.predict_all(model=model, k=5).scores) == 5


def create_hpo_config(model, **overrides):
    return {
        "dataset": "Nations",
        "dataset_kwargs": {"create_inverse_triples": True},
        "model": model,
        "regularizer": "DURA",
        "training_loop": "OneVsAll",
        "training_kwargs": {"num_epochs": 2, "batch_size": 1024, "use_tqdm": False},
        "evaluator": "FastRankBased",
        "evaluation_kwargs": {"use_tqdm": False},
    } | overrides


@parametrize_models
def test_study_prunes_resumes_and_exports_best_config(model, tmp_path):
    storage_kwargs = {
        "storage": f"sqlite:///{tmp_path}/study.db",
        "study_name": "s",
        "load_if_exists": True,
        "n_trials": 1,
    }
    options = create_hpo_config(model, stopper="early", stopper_kwargs={"frequency": 1}, **storage_kwargs)
    hpo_pipeline(**options)
    result = hpo_pipeline(**options, pruner=optuna.pruners.ThresholdPruner(lower=2.0))
    assert [trial.state.name for trial in result.study.trials] == ["COMPLETE", "PRUNED"]
    result.save_to_directory(tmp_path)
    rerun = pipeline_from_path(tmp_path / "best_pipeline" / "pipeline_config.json")
    assert rerun.model.settings["embedding_dim"] == result.study.best_params["model.embedding_dim"]


def test_optimize_and_ablation_commands_export_best_pipelines(tmp_path):
    search = {"metadata": {}, "pipeline": create_hpo_config("UniBi", loss="CrossEntropy"), "optuna": {"n_trials": 1}}
    grid = {"datasets": ["Nations"], "models": ["ItoE", "UniBi"], "losses": ["CrossEntropy"], "optimizers": ["Adam"]}
    grid |= {"training_loops": ["OneVsAll"], "create_inverse_triples": [True], "epochs": 1}
    ablation = {"metadata": {}, "ablation": grid, "optuna": {"n_trials": 1}}
    for command, config, num_studies in (("optimize", search, 1), ("ablation", ablation, 2)):
        (tmp_path / "config.json").write_text(json.dumps(config))
        arguments = ["experiments", command, str(tmp_path / "config.json"), "-d", str(tmp_path / command)]
        assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
        assert len(list((tmp_path / command).rglob("best_pipeline"))) == num_studies


def test_killed_worker_loses_only_its_trial_in_shared_study(tmp_path):
    storage_kwargs = {"storage": f"sqlite:///{tmp_path}/study.db", "study_name": "s"}
    study = optuna.create_study(**storage_kwargs, direction="maximize")

    def start_worker(epochs):
        options = create_hpo_config(
            "ItoE", training_kwargs={"num_epochs": epochs, "use_tqdm": False}, n_trials=2, **storage_kwargs
        )
        code = f"from pykeen.hpo import hpo_pipeline; hpo_pipeline(**{options}, load_if_exists=True)"
        return subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL)

    killed_worker, completing_worker = start_worker(10**6), start_worker(1)
    try:
        assert completing_worker.wait(120) == 0
        while len(study.trials) < 3 and killed_worker.poll() is None:
            time.sleep(0.1)
    finally:
        killed_worker.kill()
    assert sorted(trial.state.name for trial in study.trials) == ["COMPLETE", "COMPLETE", "RUNNING"]
    assert (
        len(hpo_pipeline(**create_hpo_config("ItoE", n_trials=1, load_if_exists=True, **storage_kwargs)).study.trials)
        == 4
    )
