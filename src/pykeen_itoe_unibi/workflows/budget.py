"""A time limit that includes validation, which can take longer than training for a model without a matrix product."""

import time
from typing import Any

import torch
from pykeen.models import model_resolver

from ..integration.evaluator import FastRankBasedEvaluator
from ..integration.stopping import SINGLE_VALIDATION_FRACTION, SampledEarlyStopper, sample_triples
from ..recipes import merge_settings


def limit_training_time(seconds: float, arguments: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Apply a time limit to a pipeline run.

    :param seconds: the time limit for training and validation.
    :param arguments: the arguments of ``pipeline``.
    :param device: the device on which to measure the evaluation speed.
    :return: the arguments with ``max_seconds``, and with a stopper that validates on a sample.
    """
    if arguments["stopper"] is not None:
        size, duration = _estimate_validation_size(arguments, SINGLE_VALIDATION_FRACTION * seconds, device)
        seconds = max(seconds - 1.5 * duration, seconds / 2)  # leaves time for the final validation
        stopper_kwargs = {"num_triples": size, "max_seconds": seconds}
        arguments = merge_settings(arguments, {"stopper": SampledEarlyStopper, "stopper_kwargs": stopper_kwargs})
    return merge_settings(arguments, {"training_loop_kwargs": {"max_seconds": seconds}})


def _estimate_validation_size(arguments: dict[str, Any], seconds: float, device: torch.device) -> tuple[int, float]:
    """Time an untrained model. Returns the number of triples that it ranks in about ``seconds``, and their duration."""
    training, triples = arguments["dataset"].training, arguments["dataset"].validation.mapped_triples
    model = model_resolver.make(arguments["model"], arguments["model_kwargs"], triples_factory=training, random_seed=0)
    model, evaluator, size = model.to(device), FastRankBasedEvaluator(), 8
    while True:
        sample, start_time = sample_triples(triples, size), time.monotonic()
        evaluator.evaluate(model, sample, additional_filter_triples=[training.mapped_triples], use_tqdm=False)
        duration = time.monotonic() - start_time
        # The duration of a small sample is mostly fixed overhead.
        if len(sample) == len(triples) or duration > (seconds / 2 if size >= 128 else 2 * seconds):
            size = min(max(int(len(sample) * seconds / max(duration, 1e-9)), len(sample)), len(triples))
            return size, duration * size / len(sample)
        size *= 4
