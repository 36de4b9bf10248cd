"""Timing utilities. Each case runs in a separate process, and a long epoch is extrapolated from its first steps."""

import logging
import multiprocessing
import os
import resource
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from pykeen.training.callbacks import TrainingCallback

DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")
WARM_UP_STEPS = 2 if DEVICE == "cpu" else 4  # on a GPU, the first steps capture a CUDA graph


class TimingComplete(Exception):
    """Stops training once the timer has measured enough steps."""


def get_synchronized_time() -> float:
    """Return ``time.perf_counter()`` after all queued GPU work has finished."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class StepTimer(TrainingCallback):
    """Times the steps after a warm-up. It stops training after ``max_steps`` if given, or else ``min_seconds``."""

    def __init__(self, min_seconds: float = 2.5, max_steps: int | None = None) -> None:
        super().__init__()
        self.min_seconds, self.max_steps, self.timestamps = min_seconds, max_steps, []

    def post_batch(self, **_: Any) -> None:
        # The GPU is synchronized only before the first timed step and after the last.
        is_last_warm_up_step = len(self.timestamps) == WARM_UP_STEPS - 1
        self.timestamps.append(get_synchronized_time() if is_last_warm_up_step else time.perf_counter())
        timed_steps = len(self.timestamps) - WARM_UP_STEPS
        is_long_enough = timed_steps > 1 and self.timestamps[-1] - self.timestamps[WARM_UP_STEPS - 1] > self.min_seconds
        if timed_steps == self.max_steps or (not self.max_steps and is_long_enough):
            self.timestamps[-1] = get_synchronized_time()
            raise TimingComplete

    def measure_seconds_per_step(self, train: Callable[[], object]) -> float:
        try:
            train()
        except TimingComplete:
            return (self.timestamps[-1] - self.timestamps[WARM_UP_STEPS - 1]) / (len(self.timestamps) - WARM_UP_STEPS)
        raise RuntimeError("Training ended before the timer had measured enough steps.")


def measure_min_seconds(function: Callable[[], object], repeats: int = 2) -> float:
    durations = []
    for _ in range(repeats):
        start_time = get_synchronized_time()
        function()
        durations.append(get_synchronized_time() - start_time)
    return min(durations)


def get_peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _run_with_peak_memory(function: Callable[[], Any]) -> tuple[Any, float]:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    return function(), get_peak_gigabytes()


def run_in_subprocess(function: Callable[[], Any]) -> tuple[Any, float]:
    """Call ``function`` in a new process, and return its result and the process's peak memory in GB.

    The calling process must not have run torch operations, since torch's thread pools do not survive a fork.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork" if DEVICE == "cpu" else "spawn")) as pool:
        return pool.submit(_run_with_peak_memory, function).result()
