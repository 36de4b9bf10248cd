"""Measure large graphs and distributed training: ``python -m experiments.scale [SECTION ...]``.

Run it on an idle machine. It replaces the CPU tables in the docs, or the GPU table with BENCHMARK_DEVICE=cuda.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from pykeen.datasets import EagerDataset
from pykeen.pipeline import pipeline
from pykeen.training.callbacks import TrainingCallback

import pykeen_itoe_unibi as api
from pykeen_itoe_unibi.data.labelled import clone_factory
from pykeen_itoe_unibi.data.synthetic import clustered_graph, skewed_graph

from .benchmark.timing import DEVICE, get_synchronized_time, measure_min_seconds, run_in_subprocess
from .pages import Rows, describe_hardware, publish, select_sections

MODELS, GRAPH_GENERATORS = ("UniBi", "ItoE"), {"clustered": clustered_graph, "skewed": skewed_graph}
LARGE_ENTITY_COUNT, HUGE_ENTITY_COUNT = 200_000, 2_000_000


class TrainingTimer(TrainingCallback):
    """Measures from its construction to the end of training: CPU time, or wall-clock time on a GPU."""

    get_time = staticmethod(time.process_time if DEVICE == "cpu" else get_synchronized_time)

    def __init__(self) -> None:
        super().__init__()
        self.start_time = self.get_time()

    def post_epoch(self, **_: Any) -> None:
        self.step_count = int(max(x["step"] for x in self.optimizer.state.values() if x))

    def post_train(self, **_: Any) -> None:
        self.seconds = self.get_time() - self.start_time


def _subsample_evaluation_splits(graph: EagerDataset, max_triples: int = 2000) -> EagerDataset:
    """Return ``graph`` with at most ``max_triples`` evenly spaced test and validation triples each."""
    samples = (
        clone_factory(x, x.mapped_triples[:: max(x.num_triples // max_triples, 1)][:max_triples])
        for x in (graph.testing, graph.validation)
    )
    return EagerDataset(graph.training, *samples)


def _train_and_evaluate(
    model: str, kind: str, entity_count: int, evidence: bool = False, **overrides: Any
) -> dict[str, Any]:
    full_graph = GRAPH_GENERATORS[kind](entity_count, 10 * entity_count)
    graph = _subsample_evaluation_splits(full_graph)
    arguments = api.recipe(model, graph, **overrides)
    timer = arguments["training_kwargs"]["callbacks"] = TrainingTimer()
    result = pipeline(**arguments, device=DEVICE, random_seed=0, use_tqdm=False)
    epochs = timer.step_count * arguments["training_kwargs"]["batch_size"] / graph.training.num_triples / 2
    row = {
        "Graph": f"{kind}, {entity_count:,}",
        "Model": f"{model} {result.model.settings['embedding_dim']}",
        "Epochs": f"{epochs:.2g}",
        "Seconds": round(timer.seconds),
        "MRR": f"{result.get_metric('mrr'):.3f}",
        "Hits@10": f"{result.get_metric('hits@10'):.3f}",
    }
    if evidence:
        start_time = timer.get_time()
        api.calibrate(result.model, full_graph.validation, evidence=True)
        row["Fitting evidence (s)"] = round(timer.get_time() - start_time)
        known = [graph.training.mapped_triples, graph.validation.mapped_triples]  # the pipeline's filter
        metrics = api.FastRankBasedEvaluator().evaluate(
            result.model, graph.testing.mapped_triples, additional_filter_triples=known, use_tqdm=False
        )
        row["MRR with it"] = f"{metrics.get_metric('mrr'):.3f}"
    return row


def _measure_in_subprocess(*arguments: Any, **overrides: Any) -> dict[str, Any]:
    row, peak_gigabytes = run_in_subprocess(partial(_train_and_evaluate, *arguments, **overrides))
    return row | {"Peak (GB)": f"{peak_gigabytes:.1f}"} if DEVICE == "cpu" else row


def measure_clustered_graph() -> Rows:
    return (_measure_in_subprocess(model, "clustered", LARGE_ENTITY_COUNT, evidence=True) for model in MODELS)


def measure_skewed_graph() -> Rows:
    """Train for one epoch, with and without neighbour smoothing."""
    for model in MODELS:
        for name, loop_kwargs in (("yes", {}), ("no", {"smooth_start": None, "smoothing": None})):
            row = _measure_in_subprocess(
                model, "skewed", LARGE_ENTITY_COUNT, training_kwargs={"num_epochs": 1}, training_loop_kwargs=loop_kwargs
            )
            yield {"Smoothing": name} | row


def measure_huge_graph() -> Rows:
    """Train for two epochs."""
    return (
        _measure_in_subprocess(model, "clustered", HUGE_ENTITY_COUNT, training_kwargs={"num_epochs": 2})
        for model in MODELS
    )


def measure_gpu() -> Rows:
    return (
        _measure_in_subprocess(model, "clustered", size, evidence=True)
        for size in (LARGE_ENTITY_COUNT, HUGE_ENTITY_COUNT)
        for model in MODELS
    )


def _write_huge_graph(path: Path) -> None:
    triples = clustered_graph(HUGE_ENTITY_COUNT, 10 * HUGE_ENTITY_COUNT).training.mapped_triples
    pd.DataFrame(triples.numpy()).to_csv(path, sep="\t", header=False, index=False)


def measure_reading() -> Rows:
    with tempfile.TemporaryDirectory() as directory:
        run_in_subprocess(partial(_write_huge_graph, path := Path(directory, "graph.tsv")))
        seconds, peak_gigabytes = run_in_subprocess(partial(measure_min_seconds, partial(api.GraphFiles, path), 1))
    yield {
        "Work": "Read and split 20 million triples as TSV",
        "Seconds": round(seconds),
        "Peak (GB)": f"{peak_gigabytes:.1f}",
    }


def _launch_workers(worker_count: int) -> list[list[float]]:
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={worker_count}"]
    command += ["--master-addr=127.0.0.1", "-m", "experiments.scale", "worker"]
    output = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout.splitlines()[-1])


class EpochTimer(TrainingCallback):
    """Measures the seconds from the first step to the end of the epoch."""

    start_time = 0.0

    def on_batch(self, **_: Any) -> None:
        self.start_time = self.start_time or time.perf_counter()

    def post_epoch(self, **_: Any) -> None:
        self.seconds = time.perf_counter() - self.start_time


def _run_worker() -> Iterator[list[float]]:
    """Train each model for one epoch of its recipe, and yield the seconds and the test MRR."""
    graph = _subsample_evaluation_splits(skewed_graph(LARGE_ENTITY_COUNT, 10 * LARGE_ENTITY_COUNT), 1000)
    for model in MODELS:
        arguments = api.recipe(model, graph, stopper=None, stopper_kwargs=None, training_kwargs={"num_epochs": 1})
        timer = arguments["training_kwargs"]["callbacks"] = EpochTimer()
        mrr = pipeline(**arguments, random_seed=0, use_tqdm=False).get_metric("mrr")
        yield [timer.seconds, mrr]


def measure_workers() -> Rows:
    for model, single, parallel in zip(MODELS, _launch_workers(1), _launch_workers(2), strict=True):
        cells = {
            name: "{:.1f} s, MRR {:.3f}".format(*x) for name, x in (("One worker", single), ("Two workers", parallel))
        }
        yield {"Model": model} | cells | {"Speed-up": f"{single[0] / parallel[0]:.2f}"}


#: The function that measures each CPU table, by marker name.
CPU_SECTIONS = {
    "clustered": measure_clustered_graph,
    "skewed": measure_skewed_graph,
    "huge": measure_huge_graph,
    "reading": measure_reading,
    "workers": measure_workers,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        sys.stdout.write(f"{list(_run_worker())}\n")
        sys.exit()
    for name, measure in select_sections(CPU_SECTIONS if DEVICE == "cpu" else {"gpu": measure_gpu}).items():
        publish(name, measure(), "" if name == "workers" else describe_hardware(DEVICE))
