"""GPU benchmarks, which time complete epochs and runs in one process."""

import statistics
from copy import deepcopy
from itertools import pairwise
from typing import Any

from pykeen.pipeline import pipeline
from pykeen.trackers import ResultTracker

import pykeen_itoe_unibi as api

from ..configs import generate_shipped_configs
from ..evidence import FB15K237, get_trained_model, rank_test_triples
from ..pages import Rows
from . import cases
from .timing import DEVICE, get_synchronized_time


class EpochTimer(ResultTracker):
    """Times each epoch. It is a tracker, because a callback makes the loop verify its CUDA graph in every epoch."""

    def __init__(self) -> None:
        self.timestamps = [get_synchronized_time()]

    def log_metrics(self, *_: Any, **__: Any) -> None:
        self.timestamps.append(get_synchronized_time())

    def get_durations(self) -> list[float]:
        return [end - start for start, end in pairwise(self.timestamps)]


def benchmark_exact_epochs() -> Rows:
    pytorch_seconds = cases.time_pytorch_epoch(FB15K237, 1000)
    _, training, model = cases.create_model(FB15K237, "UniBi", {"embedding_dim": 500})
    for mode, options in {"replayed": {}, "compiled and replayed": {"compile": True}}.items():
        timer = EpochTimer()
        loop = api.OneVsAllTrainingLoop(model=model, triples_factory=training, result_tracker=timer, **options)
        loop.train(training, 4, 1000, use_tqdm=False)
        first_epoch, *later_epochs = timer.get_durations()
        epoch_seconds = statistics.median(later_epochs)
        yield {
            "Step": mode,
            "Set-up (s)": f"{first_epoch - epoch_seconds:.1f}",
            "Epoch (s)": f"{epoch_seconds:.2f}",
            "Plain PyTorch (s)": f"{pytorch_seconds:.2f}",
            "Speed-up": f"{pytorch_seconds / epoch_seconds:.1f}x",
        }


def benchmark_fast_configs() -> Rows:
    for name, config in generate_shipped_configs():
        if name.endswith("_fast"):
            result = pipeline(**config["pipeline"], device=DEVICE, use_tqdm=False)
            yield {
                "Config": f"`{name}`",
                "Epochs": len(result.losses),
                "Training (s)": f"{result.train_seconds:.1f}",
                "Test MRR": f"{result.get_metric('mrr'):.3f}",
            }


def benchmark_reranker() -> Rows:
    model, start_time = deepcopy(get_trained_model(FB15K237)), get_synchronized_time()
    model.state = model.fit_state(model.state)
    fit_end_time, mrr = get_synchronized_time(), api.summarise(rank_test_triples(model, FB15K237))["mrr"]
    yield {
        "Fitting (s)": f"{fit_end_time - start_time:.1f}",
        "Ranking (s)": f"{get_synchronized_time() - fit_end_time:.1f}",
        "Test MRR": f"{mrr:.3f}",
    }


#: The function that measures each table, by marker name.
SECTIONS = {
    "gpu epoch": benchmark_exact_epochs,
    "gpu training": benchmark_fast_configs,
    "gpu evidence": benchmark_reranker,
}
