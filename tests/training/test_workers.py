"""Distributed training with two workers on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from oracles import assert_close, create_random_factory, generate_people_triples
from pykeen.pipeline import pipeline
from pykeen.training.callbacks import TrainingCallback

from pykeen_itoe_unibi import OneVsAllTrainingLoop, UniBi


class CenteringCallback(TrainingCallback):
    """Reads every row between two steps."""

    def pre_batch(self, **_):
        table = next(self.model.parameters()).detach()
        table.sub_(table.mean(0), alpha=0.5)


def train_all_configs(device):
    """SGD exposes the gradients; Adam with sparse updates shards the entity table across the workers."""
    results = []
    for model, optimizer, loop_kwargs, *callbacks in (
        ("UniBi", "SGD", {"relation_prediction": 1, "precision": "float32"}),
        ("ItoE", "SGD", {"num_candidates": 10}),
        ("ItoE", "Adam", {"num_candidates": 10, "row_updates": True, "smooth_start": 1, "near_candidates": 2}),
        ("UniBi", "Adam", {"num_candidates": 10, "row_updates": True, "precision": "float32"}, CenteringCallback()),
    ):
        result = pipeline(
            training=create_random_factory(40, 3, 300),
            testing=create_random_factory(40, 3, 21, inverse=False, seed=1),
            model=model,
            model_kwargs={"embedding_dim": 8, "init_scale": 0.3},
            regularizer="DURA",
            optimizer=optimizer,
            optimizer_kwargs={"lr": 0.05} | ({"eps": 1e-3} if optimizer == "Adam" else {}),
            training_loop="OneVsAll",
            training_loop_kwargs=loop_kwargs,
            training_kwargs={"num_epochs": 2, "batch_size": 200, "callbacks": callbacks},
            clear_optimizer=False,
            evaluator="FastRankBased",
            random_seed=0,
            device=device,
        )
        moments = result.training_loop.optimizer.state_dict()["state"].get(0, {})
        results.append([result.model.state_dict(), moments, result.losses, result.get_metric("mrr")])
    return results


def count_steps_within_time_limit(rank):
    """A step takes one second on the mocked clock of rank 0, and two on that of rank 1."""
    steps, factory = [], create_random_factory(40, 3, 300)

    class StepCounter(TrainingCallback):
        def pre_batch(self, **_):
            steps.append(1 + rank)

    loop = OneVsAllTrainingLoop(
        model=UniBi(triples_factory=factory, embedding_dim=8), triples_factory=factory, max_seconds=9
    )
    with mock.patch("time.monotonic", lambda: sum(steps)):
        loop.train(factory, 9, 200, callbacks=StepCounter())
    return len(steps)


def start_torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(command, env=environment)


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_two_workers_match_one_worker_and_share_the_time_limit(device, tmp_path):
    assert start_torchrun(__file__, tmp_path, device).wait(120) == 0
    expected = train_all_configs(device)
    for rank in (0, 1):
        results, steps = torch.load(tmp_path / f"{rank}.pt", device)
        assert steps == 4
        assert_close(results, expected, 1e-5 if device == "cpu" else 1e-3)


def test_job_resumes_after_a_worker_is_killed(tmp_path, capfd):
    script = Path(sys.executable).with_name("itoe-unibi")
    (graph_file := tmp_path / "graph.tsv").write_text("\n".join(map("\t".join, generate_people_triples())))
    command = ["--no-python", script, "train", graph_file, "-o", tmp_path, "--epochs", 24, "--dimension", 8]
    command += ["--no-learn-held-out"]
    job = start_torchrun(*command)
    while not (tmp_path / "checkpoint.safetensors").exists():
        assert job.poll() is None
        time.sleep(0.01)
    psutil.Process(job.pid).children()[-1].kill()
    assert job.wait(60) != 0 and not (tmp_path / "model.safetensors").exists()
    assert start_torchrun(*command).wait(120) == 0
    assert capfd.readouterr().err.count("Resuming from") == 1
    assert json.loads((tmp_path / "metrics.json").read_text())["triples_ranked"] == 150


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    torch.save((train_all_configs(sys.argv[2]), count_steps_within_time_limit(rank)), Path(sys.argv[1]) / f"{rank}.pt")
