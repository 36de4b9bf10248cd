"""Time each CLI command on a small and a large graph: ``python -m experiments.benchmark.commands [GRAPH ...]``.

With GRAPH arguments, the times are only printed. Otherwise they replace the table in the docs.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import pykeen_itoe_unibi as api

from ..pages import describe_hardware, publish
from .timing import measure_min_seconds, run_in_subprocess

DATASETS = {"Kinships": "Kinships", "FB15k-237": "FB15k237Full"}


def time_command(*arguments: Any) -> str:
    """Run ``itoe-unibi`` with ``arguments``, and format its wall-clock time and peak memory."""
    start_time, command = time.monotonic(), [Path(sys.executable).with_name("itoe-unibi"), *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed with wait status {status}.")
    return f"{time.monotonic() - start_time:.1f} s, {usage.ru_maxrss / 2**20:.1f} GB"


def _prepare_inputs(model_directory: Path, query_file: Path, triple_file: Path) -> tuple[Any, float]:
    """Write the input files. Return a held-out triple, and the seconds per query of a warm ``Predictor``."""
    model, generator = api.load(model_directory), np.random.default_rng(0)
    graph, predictor = model.graph, api.Predictor(model)
    columns = (
        generator.choice(x.labels[is_trained.numpy()], 100_000)
        for x, is_trained in zip(graph.vocabularies, graph.trained_masks, strict=False)
    )
    queries, held_out = list(zip(*columns, strict=True)), graph.decode_triples(model.state.validation)
    for file, rows in ((query_file, queries), (triple_file, generator.permutation(held_out)[:100])):
        file.write_text("".join("\t".join(row) + "\n" for row in rows), "utf-8")
    return held_out[0], measure_min_seconds(lambda: [predictor.predict(*query) for query in queries[:100]]) / 100


def time_commands(graph: str, directory: Path) -> Iterator[tuple[str, str]]:
    model_directory, copy_directory, query_file, triple_file = (
        directory / name for name in ("model", "plain", "queries.tsv", "new.tsv")
    )
    # The held-out triples are left for `evaluate` and `update`.
    yield "`train`", time_command("train", graph, "-o", model_directory, "--no-learn-held-out")
    metrics = json.loads((model_directory / "metrics.json").read_text())
    yield "its test MRR, and that without evidence", "{mrr:.3f}, {embedding_mrr:.3f}".format(**metrics)
    # In a subprocess, because each command would inherit the peak memory of this process.
    ((head, relation, tail), query_seconds), _ = run_in_subprocess(
        partial(_prepare_inputs, model_directory, query_file, triple_file)
    )
    query = "--head", head, "--relation", relation
    yield "`predict`, one query", time_command("predict", model_directory, *query)
    yield "the same by a warm `Predictor`", f"{1000 * query_seconds:.0f} ms"
    yield "`predict`, 100,000 random queries", time_command("predict", model_directory, "--queries", query_file)
    shutil.copytree(model_directory, copy_directory)
    yield "`calibrate --no-evidence`", time_command("calibrate", copy_directory, "--no-evidence")
    yield "the 100,000 queries without evidence", time_command("predict", copy_directory, "--queries", query_file)
    yield "`predict`, two steps", time_command("predict", model_directory, *query, "--relation", f"^{relation}")
    yield "`explain`", time_command("explain", model_directory, *query, "--tail", tail)
    yield "`rules`", time_command("rules", model_directory)
    yield "`discover`, the whole graph", time_command("discover", model_directory)
    yield "`report`", time_command("report", model_directory)
    yield "`export`", time_command("export", model_directory)
    reading = "--columns", "1,2,3", "--no-header"
    yield "`evaluate`, 100 triples", time_command("evaluate", model_directory, triple_file, *reading)
    yield "`update`, 100 triples", time_command("update", model_directory, triple_file, *reading)


if __name__ == "__main__":
    rows: dict[str, dict[str, str]] = {}
    for name, graph in (dict(zip(sys.argv[1:], sys.argv[1:], strict=True)) or DATASETS).items():
        with tempfile.TemporaryDirectory() as directory:
            for workload, result in time_commands(graph, Path(directory)):
                print(name, workload, result, flush=True)
                rows.setdefault(workload, {"Work": workload})[name] = result
    if len(sys.argv) == 1:
        publish("commands", rows.values(), describe_hardware("cpu"))
