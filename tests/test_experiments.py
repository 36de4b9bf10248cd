"""The experiment configs, their records and generated tables, and the recipes that they come from."""

import json
import random

import pytest
from pykeen.hpo import hpo_pipeline_from_config
from pykeen.pipeline import pipeline, pipeline_from_config

from experiments import configs, evidence, figures, pages, record, results, scale
from experiments.benchmark import __main__ as benchmark
from experiments.configs import CONFIG_DIRECTORY, RECORD_DIRECTORY
from pykeen_itoe_unibi import clustered_graph, evaluate, predict, read_triples, recipe
from pykeen_itoe_unibi.graph import GraphStatistics
from pykeen_itoe_unibi.recipes import create_settings, merge_settings

SHIPPED = dict(configs.generate_shipped_configs())
#: On the cyclic graph, an untrained model has an MRR of about .2, and a perfect one has 1.
MIN_CYCLIC_MRR = 0.6


@pytest.fixture(scope="module")
def cyclic_graph(tmp_path_factory):
    """A directory of splits. Relation r links each of 5 groups of 4 entities to the group r positions ahead.

    It has the 100 validation triples that a reranker needs, and few entities, which keeps the reranker's fit short.
    """
    pairs = [(head, tail) for head in range(20) for tail in range(20)]
    lines = [f"e{h}\tr{r}\te{t}\n" for r in range(1, 5) for h, t in pairs if t // 4 == (h // 4 + r) % 5]
    random.Random(0).shuffle(lines)
    directory = tmp_path_factory.mktemp("cyclic")
    for name, split in {"valid": lines[:100], "test": lines[100:160], "train": lines[160:]}.items():
        (directory / f"{name}.tsv").write_text("".join(split))
    return directory


def override_config(name, **overrides):
    return SHIPPED[name] | {"pipeline": merge_settings(SHIPPED[name]["pipeline"], overrides)}


def create_umls_config(name, num_epochs):
    """An untrained model has an MRR of about .06 on UMLS."""
    return override_config(name, dataset="UMLS", training_kwargs={"num_epochs": num_epochs, "batch_size": 500})


def train_config(name, directory, num_epochs, **overrides):
    data = {"dataset": "GraphFiles", "dataset_kwargs": {"path": directory}}
    training_kwargs = {"num_epochs": num_epochs, "batch_size": 100}
    return pipeline_from_config(override_config(name, **data, training_kwargs=training_kwargs, **overrides))


def test_json_files_match_their_generators():
    files = [path for path in CONFIG_DIRECTORY.rglob("*.json") if path.parent != RECORD_DIRECTORY]
    actual = {x.relative_to(CONFIG_DIRECTORY).with_suffix("").as_posix(): json.loads(x.read_text()) for x in files}
    assert actual == SHIPPED, "run: python -m experiments.configs"


def test_every_record_has_the_current_config():
    current = SHIPPED | dict(configs.generate_unshipped_configs())
    for stored in (json.loads(path.read_text()) for path in RECORD_DIRECTORY.iterdir()):
        seed = {} if "trials" in stored else {"random_seed": stored["seed"]}
        assert stored["config"] == current[stored["name"]]["pipeline"] | seed, stored["name"]


def test_paper_records_are_close_to_the_published_mrr():
    """Each complete run of a variant that its paper reports is within .02 of the paper's MRR."""
    published = {name: x["results"]["mean_reciprocal_rank"] for name, x in SHIPPED.items() if "results" in x}
    recorded = {name: records[0]["metrics"]["mrr"] for name in published if (records := results.load_records(name))}
    assert len(recorded) >= 5
    assert recorded == pytest.approx({name: published[name] for name in recorded}, abs=0.02)


@pytest.mark.parametrize("name", ["quickstart", "itoe/wn18rr_fast", "itoe/wn18rr_paper"])
def test_untrained_model_misses_the_mrr_floor(name, cyclic_graph):
    assert train_config(name, cyclic_graph, 1, optimizer_kwargs={"lr": 0.0}).get_metric("mrr") < MIN_CYCLIC_MRR / 2


@pytest.mark.parametrize("name", [name for name in SHIPPED if not name.endswith("_study")])
def test_every_config_learns(name, cyclic_graph):
    settings = SHIPPED[name]["pipeline"]
    if settings["loss"] == "Softplus":
        # negative_weight depends on the entity count, and the config's learning rate would need over 1,000 steps.
        overrides = {"training_loop_kwargs": {"negative_weight": 1.0}, "optimizer_kwargs": {"lr": 0.03}}
        result = train_config(name, cyclic_graph, 70, **overrides)
    else:
        result = train_config(name, cyclic_graph, 10)
    assert result.get_metric("mrr") > MIN_CYCLIC_MRR
    if settings["model_kwargs"].get("evidence"):  # the reranker alone would reach the floor
        assert predict(result.model, "e0", "r1").probability.notna().all()
        test_triples = read_triples(cyclic_graph / "test.tsv", header=False)
        assert evaluate(evidence.copy_without_reranker(result.model), test_triples)["mrr"] > MIN_CYCLIC_MRR


@pytest.mark.parametrize("name", [name for name in SHIPPED if name.endswith("_study") and "_paper" not in name])
def test_every_recipe_study_learns(name):
    config = merge_settings(create_umls_config(name, 2), {"optuna": {"n_trials": 1, "sampler_kwargs": {"seed": 0}}})
    assert hpo_pipeline_from_config(config).study.best_value > 0.2


def test_paper_config_uses_the_best_trial_of_its_study(tmp_path, monkeypatch):
    for module in (configs, record):
        monkeypatch.setattr(module, "RECORD_DIRECTORY", tmp_path)
    name = "itoe/fb15k237_paper"
    trials = record.record_experiment(f"{name}_study", create_umls_config(f"{name}_study", 1))["trials"]
    assert len({trial["optimizer.weight_decay"] for trial in trials}) == 2
    expected = max(trials, key=lambda trial: trial["validation_mrr"])["optimizer.weight_decay"]
    assert dict(configs.generate_shipped_configs())[name]["pipeline"]["optimizer_kwargs"]["weight_decay"] == expected


def test_publish_replaces_the_table_in_the_one_page_with_its_marker(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "DOCS_DIRECTORY", tmp_path / "docs")
    (page := tmp_path / "docs/benchmarks/speed.md").parent.mkdir(parents=True)
    page.write_text("Before\n<!-- gpu -->\nold\n<!-- end -->\nAfter\n")
    (readme := tmp_path / "README.md").write_text("<!-- gpu epoch -->\n<!-- end -->\n")
    pages.publish("gpu", [{"MRR": 0.5}], "One seed")
    assert page.read_text() == "Before\n<!-- gpu -->\n| MRR |\n| --- |\n| 0.5 |\n\nOne seed.\n<!-- end -->\nAfter\n"
    with pytest.raises(ValueError, match="found 0"):
        pages.publish("cpu", [])
    readme.write_text(page.read_text())
    with pytest.raises(ValueError, match="found 2"):
        pages.publish("gpu", [])


def test_every_table_has_exactly_one_marker():
    names = [*results.TABLES, *evidence.SECTIONS, *figures.SECTIONS, *scale.CPU_SECTIONS, "gpu", "updates", "commands"]
    for name in (*names, *benchmark.SECTIONS, *benchmark.gpu.SECTIONS, "training without bfloat16"):
        assert f"<!-- {name} -->" in pages.find_page(name).read_text("utf-8")


def test_quickstart_reaches_the_unibi_mrr_floor():
    assert pipeline_from_config(SHIPPED["quickstart"]).get_metric("mrr") > 0.92


def test_recipe_reaches_the_itoe_mrr_floor():
    arguments = recipe("ItoE", "UMLS", training_kwargs={"num_epochs": 30})
    assert pipeline(**arguments, random_seed=0).get_metric("mrr") > 0.88


def test_recipe_splits_off_validation_triples_without_modifying_the_dataset():
    dataset = clustered_graph(200, 2000)
    dataset.validation = None
    prepared = recipe("UniBi", dataset)["dataset"]
    assert prepared.create_inverse_triples and not dataset.create_inverse_triples
    assert prepared.training.num_triples + prepared.validation.num_triples == dataset.training.num_triples
    assert prepared.testing is dataset.testing


def test_large_validation_split_is_sampled_but_still_filtered(monkeypatch):
    monkeypatch.setattr("pykeen_itoe_unibi.recipes.get_ranking_budget", lambda entities: 10)
    dataset = clustered_graph(200, 2000)
    arguments = recipe("ItoE", dataset, training_kwargs={"num_epochs": 2})
    result = pipeline(**arguments, random_seed=0)
    assert result.stopper.evaluation_triples_factory.num_triples == 10
    assert result.get_metric("mrr") == pytest.approx(
        evaluate(result.model, dataset.testing, known=[dataset.validation.mapped_triples])["mrr"]
    )
    assert create_settings("UniBi", GraphStatistics(2_000_000, 20, 20_000_000))["model_kwargs"]["embedding_dim"] == 128


def test_itoe_recipe_has_a_high_dimension_only_on_a_small_dense_graph():
    statistics = [configs.get_graph_statistics(name) for name in ("CoDExSmall", "UMLS", "FB15k237Full")]
    statistics.append(GraphStatistics(2000, 40, 20_000))
    assert [create_settings("ItoE", x)["model_kwargs"]["embedding_dim"] for x in statistics] == [256, 32, 32, 32]
