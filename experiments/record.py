"""Run configs and studies, and record their results: ``python -m experiments.record NAME ... [--seeds 0 1 2]``.

A NAME is a config name from configs.py, such as unibi/wn18rr_fast, or a glob pattern such as 'ablation/*'. The trained
models are saved under runs/, for figures.py.
"""

import argparse
import copy
import fnmatch
import json
import time
from typing import Any

from pykeen.datasets import get_dataset
from pykeen.hpo import hpo_pipeline_from_config
from pykeen.pipeline import pipeline_from_config

import pykeen_itoe_unibi as api

from .configs import (
    CONFIG_DIRECTORY,
    RECORD_DIRECTORY,
    Config,
    generate_shipped_configs,
    generate_unshipped_configs,
    get_record_path,
)
from .evidence import copy_without_reranker, rank_test_triples
from .pages import describe_hardware

RUN_DIRECTORY = CONFIG_DIRECTORY.parent / "runs"


def compute_mrr_without_query_entity(model: Any, dataset: Any) -> float:
    """Return the test MRR under the ItôE paper's protocol, which also filters out the query entity."""
    test = dataset.testing.mapped_triples
    known = [dataset.validation.mapped_triples, test, test[:, [0, 1, 0]], test[:, [2, 1, 2]]]
    return api.evaluate(model, test, known=known)["mrr"]


def run_pipeline(name: str, config: Config) -> dict[str, Any]:
    settings = config["pipeline"]
    start_time = time.monotonic()
    result = pipeline_from_config(copy.deepcopy(config), use_tqdm=False)
    seconds = time.monotonic() - start_time
    metrics = {key: result.get_metric(key) for key in ("mrr", "hits_at_1", "hits_at_3", "hits_at_10", "count")}
    if settings["model_kwargs"].get("evidence"):
        ranks = rank_test_triples(copy_without_reranker(result.model), settings["dataset"])
        metrics["embedding_mrr"] = api.summarise(ranks)["mrr"]
    if name.startswith("itoe/") and "_paper" in name:
        dataset = get_dataset(dataset=settings["dataset"], dataset_kwargs=settings["dataset_kwargs"])
        metrics["mrr_without_own_entity"] = compute_mrr_without_query_entity(result.model, dataset)
    if not name.startswith(("ablation/", "noise/", "short/")):
        api.save(result.model, RUN_DIRECTORY / f"{name}.{settings['random_seed']}", overwrite=True)
    return {
        "metrics": {key: round(x, 5) for key, x in metrics.items()},
        "validation_mrr": [round(x, 5) for x in result.stopper.results],
        "epochs": len(result.losses),
        "seconds": round(seconds),
    }


def run_study(config: Config) -> dict[str, Any]:
    trials = hpo_pipeline_from_config(copy.deepcopy(config)).study.trials
    completed = [x for x in trials if x.value is not None]
    return {
        "trials": [x.params | {"validation_mrr": round(x.value, 5), "seconds": x.duration.seconds} for x in completed]
    }


def record_experiment(name: str, config: Config, seed: int = 0) -> dict[str, Any]:
    """Run a pipeline or a study, write its record to a JSON file, and return the record."""
    if "optuna" in config:
        results = run_study(config)
    else:
        config = config | {"pipeline": config["pipeline"] | {"random_seed": seed}}
        results = run_pipeline(name, config)
    record = {"name": name, "seed": seed, **results, "hardware": describe_hardware(), "config": config["pipeline"]}
    RECORD_DIRECTORY.mkdir(exist_ok=True)
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    get_record_path(name, seed).write_text(f"{{\n{lines}\n}}\n")
    return record


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments, configs = parser.parse_args(), dict([*generate_shipped_configs(), *generate_unshipped_configs()])
    if unknown := [x for x in arguments.names if not fnmatch.filter(configs, x)]:
        parser.error(f"No config in configs.py matches {', '.join(unknown)}")
    for name in (name for pattern in arguments.names for name in fnmatch.filter(configs, pattern)):
        for seed in [0] if "optuna" in configs[name] else arguments.seeds:
            result = record_experiment(name, configs[name], seed)
            print(name, f"seed {seed}, validation MRR", result.get("trials") or result["validation_mrr"], flush=True)
