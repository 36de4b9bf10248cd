import gc
import io
import json
import logging
import resource
import shutil
import signal
from functools import partial
from pathlib import Path

import openpyxl
import optuna
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from oracles import create_random_factory, create_random_model
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import MarginalDistributionBaseline
from pykeen.pipeline import pipeline, pipeline_from_path

import pykeen_itoe_unibi as api
from pykeen_itoe_unibi.cli import main
from pykeen_itoe_unibi.workflows.tables import write_xlsx

SPECIAL_LABELS = {"e0": "=1+1", "e1": "007", "e2": "{=A1}", "r0": "<script>alert(1)</script>", "r1": "$\\x$"}
SHORT_RUN = ["--epochs", 4, "--dimension", 8]


def run_cli(*arguments, exit_code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def parse_tsv(result):
    return pd.read_csv(io.StringIO(result.stdout), sep="\t", dtype=str, na_filter=False)


@pytest.fixture(scope="module", autouse=True)
def _shorten_reranker_training(reranked_result):
    """These tests check the commands, not accuracy. The shared ``reranked_result`` is fitted before the patch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pykeen_itoe_unibi.reranking.training._STEP_COUNTS", (20,))
        yield


@pytest.fixture(scope="module")
def graph_file(tmp_path_factory):
    """A random graph, with labels that a spreadsheet, a browser or matplotlib could misinterpret."""
    path = tmp_path_factory.mktemp("graph") / "graph.csv"
    pd.DataFrame(create_random_factory(40, 3, 900).triples, columns=["head", "relation", "tail"]).replace(
        SPECIAL_LABELS
    ).to_csv(path)
    return path


@pytest.fixture(scope="module", params=["unibi", "itoe"])
def model_directory(request, graph_file):
    result = run_cli("train", graph_file, "-o", graph_file.parent / request.param, "--model", request.param, *SHORT_RUN)
    assert "40 entities and 3 relations" in result.stderr
    return graph_file.parent / request.param


def test_config_reproduces_the_run(model_directory):
    assert sorted(path.name for path in model_directory.glob("[!.]*")) == [
        "config.json",
        "metrics.json",
        "model.safetensors",
    ]
    metrics = json.loads((model_directory / "metrics.json").read_text())
    assert pipeline_from_path(model_directory / "config.json").get_metric("mrr") == pytest.approx(metrics["mrr"])


def test_predict_filters_every_triple_of_the_input_file(model_directory, graph_file, tmp_path):
    known = {t for h, r, t in api.read_triples(graph_file) if (h, r) == ("007", "r2")}
    query = ["predict", model_directory, "--head", " 007", "--relation", "r2", "-k", 99]
    all_answers = parse_tsv(run_cli(*query, "--include-known"))
    assert (
        set(all_answers["tail"]) - set(parse_tsv(run_cli(*query))["tail"])
        == known
        == set(all_answers["tail"][all_answers.known == "True"])
    )
    run_cli(*query, "--include-known", "--xlsx", tmp_path / "answers.xlsx")
    cells = list(openpyxl.load_workbook(tmp_path / "answers.xlsx").active["E"])[1:]
    assert [(cell.value, cell.data_type) for cell in cells] == [(label, "s") for label in all_answers["tail"]]


def test_predict_and_evaluate_read_query_and_triple_files(model_directory, tmp_path):
    (tmp_path / "q.tsv").write_text("007\tr2\t?\n?\tr2\t007\n007\t?\te5\n")
    answers = parse_tsv(
        run_cli("predict", model_directory, "--queries", tmp_path / "q.tsv", "-k", 1, "--include-known")
    )
    assert answers["query"].tolist() == ["1", "2", "3"]
    (tmp_path / "t.tsv").write_text("e9\tr2\te3\n007\tr2\te3\ne9\tr2\te3\n")
    assert parse_tsv(run_cli("predict", model_directory, "--triples", tmp_path / "t.tsv"))["head"].tolist() == [
        "e9",
        "007",
        "e9",
    ]
    (tmp_path / "t.tsv").write_text("e9\tr2\te3\nnew\tr2\te3\n")
    result = run_cli("evaluate", model_directory, tmp_path / "t.tsv", "--include-trained")
    assert "1 of 2 triples have unknown labels" in result.stderr and json.loads(result.stdout)["triples_ranked"] == 1
    scores = parse_tsv(run_cli("predict", model_directory, "--triples", tmp_path / "t.tsv"))
    assert scores.problem[1].startswith("Line 2: Unknown entity 'new'") and scores.score[0] and not scores.score[1]
    assert (
        "Nearest: 'r2'" in run_cli("predict", model_directory, "--head", "007", "--relation", "R2", exit_code=1).stderr
    )


def test_report_is_self_contained_and_escapes_labels(model_directory, tmp_path):
    run_cli("report", model_directory, "-o", tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;alert(1)" in html and "<script" not in html
    assert html.count("src=") == html.count('src="data:image/png') == 3
    assert "no better than that guess" in html and html.count("<li>") == 15  # the graph is random
    assert "entities.npy" in run_cli("export", model_directory, "-o", tmp_path).stdout


def test_interrupted_run_keeps_the_old_model_and_resumes(model_directory, graph_file, tmp_path, monkeypatch):
    loop_class = api.OneVsAllTrainingLoop
    command = ["train", graph_file, "--model", model_directory.name, "--seed", 1, "--no-evidence", *SHORT_RUN]
    command += ["--device", "cpu", "--no-learn-held-out", "-o"]  # GPU reductions are nondeterministic
    run_cli(*command, tmp_path / "uninterrupted")
    target = shutil.copytree(model_directory, tmp_path / "resumed")
    assert "--overwrite" in run_cli(*command, target, exit_code=1).stderr
    train_epoch, epochs = loop_class._train_epoch, []

    def interrupt_once(self, **kwargs):
        epochs.append(kwargs["epoch"])
        if epochs == [1, 2]:
            raise KeyboardInterrupt
        return train_epoch(self, **kwargs)

    monkeypatch.setattr(loop_class, "_train_epoch", interrupt_once)
    run_cli(*command, target, "--overwrite", exit_code=1)
    assert (target / "model.safetensors").read_bytes() == (model_directory / "model.safetensors").read_bytes()
    run_cli(*command, target, "--overwrite")
    assert epochs == [1, 2, 2, 3, 4]
    pd.testing.assert_frame_equal(
        *(api.predict(api.load(x), "007", "r2") for x in (target, tmp_path / "uninterrupted"))
    )


def test_discover_explain_rules_and_multi_hop_queries(reranked_result, tmp_path):
    api.save(reranked_result, tmp_path)
    (tmp_path / "names.csv").write_text('id,name\ncountry3,"Oz, Land of"\n')
    (tmp_path / "targets.txt").write_text("\ufeffcountry3\r\n\r\n")
    files = ["--names", tmp_path / "names.csv", "--targets", tmp_path / "targets.txt"]
    discoveries = parse_tsv(run_cli("discover", tmp_path, "--relation", "citizen of", "-k", 2, "--reasons", *files))
    assert discoveries.tail_name.tolist() == ["Oz, Land of"] * 2
    assert len(parse_tsv(run_cli("discover", tmp_path, "-k", 3, "--most-queries", 10))) == 3
    explanation = parse_tsv(
        run_cli("explain", tmp_path, "--head", discoveries["head"][0], "--relation", "citizen of", "--tail", "country3")
    )
    assert explanation.path[0] == discoveries.path[0] and "country3" in json.loads(explanation.path[0])[-1]
    assert explanation.rule[0].partition(":")[0] in set(parse_tsv(run_cli("rules", tmp_path)).rule)
    chains = parse_tsv(run_cli("predict", tmp_path, "--head", "p0", "--relation", "likes", "--relation", "^likes"))
    assert [step[1] for step in json.loads(chains.chain[0])] == ["likes", "likes"]


def test_calibrate_adds_probabilities_to_a_pykeen_directory(trained_results, tmp_path):
    trained_results["UniBi"].save_to_directory(tmp_path)
    query = ["predict", tmp_path, "--head", "virus", "--relation", "causes"]
    assert "itoe-unibi calibrate" in (before := run_cli(*query)).stderr and not parse_tsv(before).probability.any()
    run_cli("calibrate", tmp_path)
    assert (after := parse_tsv(run_cli(*query))).probability.all() and after["tail"].equals(parse_tsv(before)["tail"])


def test_metrics_include_the_popularity_baseline_and_embedding_mrr(graph_file, tmp_path):
    result = run_cli(
        "train", graph_file, "-o", tmp_path, *SHORT_RUN, "--no-evidence", "--no-learn-held-out", "--minutes", 1
    )
    metrics, dataset = json.loads((tmp_path / "metrics.json").read_text()), api.GraphFiles(graph_file)
    baseline = MarginalDistributionBaseline(dataset.training, entity_margin=False)
    baseline.register_buffer("device_marker", torch.zeros(1))
    filters = [dataset.training.mapped_triples, dataset.validation.mapped_triples]
    expected = RankBasedEvaluator().evaluate(
        baseline,
        dataset.testing.mapped_triples,
        additional_filter_triples=filters,
        device=torch.device("cpu"),
        batch_size=99,
    )
    assert metrics["popularity_mrr"] == pytest.approx(expected.get_metric("mrr"), rel=1e-4)
    assert metrics["mrr"] == metrics["embedding_mrr"] and "no better than that guess" in result.stdout
    assert result.stdout.splitlines()[-1].startswith(f"Test MRR {metrics['mrr']:.3f}")


@pytest.mark.parametrize("model", ["itoe", "unibi"])
def test_format_1_checkpoint_resumes_with_its_original_recipe(model, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "checkpoint-1" / model / "checkpoint.safetensors", tmp_path)
    assert "Resuming from" in run_cli("train", "Nations", "-o", tmp_path, "--model", model, "--no-evidence").stderr
    assert len(json.loads((tmp_path / "metrics.json").read_text())["losses"]) == 6


def test_format_1_run_keeps_its_split_after_a_second_interruption(tmp_path, monkeypatch):
    source, loop_class = Path(__file__).parents[1] / "fixtures" / "checkpoint-1" / "mirrored", api.OneVsAllTrainingLoop
    shutil.copy(source / "checkpoint.safetensors", tmp_path)
    command, save_state = ["train", source / "graph.tsv", "-o", tmp_path, "--no-evidence"], loop_class._save_state
    with monkeypatch.context() as patch:
        patch.setattr(loop_class, "_save_state", lambda *x, **y: save_state(*x, **y) or 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run_cli(*command)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() != (source / "checkpoint.safetensors").read_bytes()
    log = run_cli(*command).stderr
    assert "Resuming from" in log and "inflates its metrics" in log
    assert len(json.loads((tmp_path / "metrics.json").read_text())["losses"]) == 6


def test_tuning_keeps_the_best_trial(graph_file, tmp_path):
    run_cli("train", graph_file, "-o", tmp_path, "--trials", 3, *SHORT_RUN)
    study = optuna.load_study(study_name=None, storage=f"sqlite:///{tmp_path}/study.db")
    assert len(study.trials) == 3
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert max(metrics["validation"]["mrr"]) == pytest.approx(study.best_value)


@pytest.mark.parametrize("model", ["unibi", "itoe"])
@pytest.mark.parametrize("text", ["a\tr\tb\n", "a\tr\tb\nb\tr\tc\nc\ts\td\na\ts\td\n"])
def test_train_predict_and_report_on_a_tiny_graph(text, model, tmp_path):
    (tmp_path / "tiny.tsv").write_text(text)
    run_cli("train", tmp_path / "tiny.tsv", "-o", tmp_path / "model", "--model", model, "--epochs", 2)
    assert len(parse_tsv(run_cli("predict", tmp_path / "model", "--head", "b", "--relation", "r")))
    run_cli("report", tmp_path / "model")


def test_invalid_input_is_rejected_before_any_write(graph_file, tmp_path):
    assert "Nearest datasets: nations" in run_cli("train", "nationz", "-o", tmp_path / "x", exit_code=1).stderr
    assert (
        "GB of memory" in run_cli("train", graph_file, "-o", tmp_path / "x", "--dimension", 10**12, exit_code=1).stderr
    )
    assert not (tmp_path / "x").exists()


def test_compare_prints_a_row_for_each_model(monkeypatch):
    """An untrained model has an MRR of about .06 on UMLS. A fixed epoch count keeps the result independent of load."""
    monkeypatch.setattr("pykeen_itoe_unibi.workflows.compare.pipeline", partial(pipeline, epochs=2))
    header, *rows = (line.split() for line in run_cli("compare", "UMLS", "--seconds", 600).stdout.splitlines())
    assert header[:2] == ["model", "mrr"]
    assert [row[0] for row in rows] == ["UniBi", "ItoE", "TransE", "RotatE", "ComplEx", "QuatE", "MuRE"]
    assert all(0.2 < float(row[1]) <= 1 for row in rows)


def test_train_options_override_the_recipe(graph_file, tmp_path):
    options = ["--batch-size", 64, "--lr", 0.02, "--regularization", 0, "--candidates", 9, "--novelty", 1]
    options += ["--model", "ITOE", "--manifold", "sphere", "--minutes", 2, "--no-evidence", "--no-learn-held-out"]
    run_cli("train", graph_file, "-o", tmp_path, *options, *SHORT_RUN)
    config = json.loads((tmp_path / "config.json").read_text())["pipeline"]
    expected = {
        "model_kwargs": {"embedding_dim": 8, "manifold": "sphere", "novelty": 1},
        "training_kwargs": {"num_epochs": 4, "batch_size": 64},
        "optimizer_kwargs": {"lr": 0.02},
        "regularizer_kwargs": {"weight": 0},
        "training_loop_kwargs": {"num_candidates": 9, "max_seconds": 120},
    }
    assert config["model"] == "ItoE" and "device" not in config
    assert {group: {key: config[group][key] for key in keys} for group, keys in expected.items()} == expected


def test_report_omits_the_analysis_of_a_model_without_one(tmp_path, monkeypatch):
    api.save(create_random_model("O2"), tmp_path)
    assert "<img" in api.report(tmp_path).read_text()
    monkeypatch.setattr(api.UniBi, "analyze", lambda self: None)
    html = api.report(tmp_path).read_text()
    assert "<img" not in html and "<h2>Settings</h2>" in html


@pytest.mark.parametrize("limit", [2000, 30_000])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_full_disk_gives_a_one_line_error_with_the_path(limit, graph_file, tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        tuning = run_cli("train", graph_file, "-o", tmp_path / "tuned", "--trials", 2, *SHORT_RUN, exit_code=1)
        training = run_cli("train", graph_file, "-o", tmp_path / "plain", "--epochs", 1, exit_code=1)
        with pytest.raises(OSError, match="a.xlsx"):
            write_xlsx([pd.DataFrame({"label": ["x" * (limit - 300)]})], tmp_path / "a.xlsx")
        gc.collect()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "study.db" in tuning.stderr.splitlines()[-1] and "plain" in training.stderr.splitlines()[-1]


def test_ctrl_c_in_a_trial_logs_no_traceback(graph_file, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("optuna"), "propagate", True)
    monkeypatch.setattr(
        api.OneVsAllTrainingLoop, "_train_epoch", lambda *_, **__: signal.default_int_handler(signal.SIGINT, None)
    )
    assert "Aborted" in run_cli("train", graph_file, "-o", tmp_path, "--trials", 2, *SHORT_RUN, exit_code=1).stderr
    assert not any(record.exc_info for record in caplog.records)
