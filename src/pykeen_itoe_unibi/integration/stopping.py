"""Validation during training: early stopping, restoring the best weights, and validated smoothing."""

import math
import tempfile
import time
import weakref
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from pykeen.stoppers import EarlyStopper, Stopper
from pykeen.trackers import MultiResultTracker
from pykeen.training.callbacks import TrainingCallback
from torch import Tensor

from ..data.labelled import clone_factory
from ..training.trainer import Trainer
from .evaluator import FastRankBasedEvaluator

#: The fraction of a time limit for a single validation, and for all validations except the final one.
SINGLE_VALIDATION_FRACTION, _TOTAL_VALIDATION_FRACTION = 0.05, 0.15
#: The maximum number of validation triples on which smoothing is evaluated.
_NUM_SMOOTHING_TRIPLES = 1000


def sample_triples(triples: Tensor, size: int) -> Tensor:
    """Sample triples with a fixed seed. shape: (num_triples, 3) -> (min(size, num_triples), 3)."""
    return triples[torch.randperm(len(triples), generator=torch.Generator().manual_seed(0))[:size]]


@dataclass
class SampledEarlyStopper(EarlyStopper):
    """An early stopper that evaluates a fixed sample of the validation triples, optionally within a time limit."""

    #: The size of the sample.
    num_triples: int = 1000
    #: The run's time limit. The stopper also validates after each quarter of it, and skips validations that do not fit.
    max_seconds: float = math.inf

    def __post_init__(self) -> None:
        super().__post_init__()
        full = self.evaluation_triples_factory  # type: ignore[has-type]
        self.evaluation_triples_factory = clone_factory(full, sample_triples(full.mapped_triples, self.num_triples))
        self._start_time = self._last_validation_time = time.monotonic()
        self._validation_seconds = 0.0

    def should_evaluate(self, epoch: int) -> bool:
        """Return whether a validation is due and fits in the time limit."""
        now = time.monotonic()
        is_due = super().should_evaluate(epoch) or now - self._last_validation_time > self.max_seconds / 4
        has_time = now - self._start_time < (1 - 2 * SINGLE_VALIDATION_FRACTION) * self.max_seconds
        return is_due and has_time and self._validation_seconds < _TOTAL_VALIDATION_FRACTION * self.max_seconds

    def should_stop(self, epoch: int) -> bool:
        """Validate, record the duration, and return whether to stop."""
        start_time, should_stop = time.monotonic(), super().should_stop(epoch)
        self._last_validation_time = time.monotonic()
        self._validation_seconds += self._last_validation_time - start_time
        return should_stop


class _DiskSnapshot:
    """A copy of a tensor or a state dict in a temporary file, since a large model has no memory for a second copy."""

    def __init__(self, value: Any, stopper: EarlyStopper) -> None:
        self._file = tempfile.TemporaryFile(dir=stopper.best_model_path.parent)  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)  # without a flush, which would fail again on a full disk
        torch.save(value, self._file)

    def load(self) -> Any:
        self._file.seek(0)
        return torch.load(self._file, map_location="cpu", weights_only=True)


class ValidationCallback(TrainingCallback):
    """Runs a PyKEEN stopper, also after the final epoch, and keeps the weights of its best result.

    PyKEEN's own callback restores the best weights only if the stopper ends the run.

    :param stopper: the stopper.
    :param trainer: the run.
    """

    def __init__(self, stopper: Stopper, trainer: Trainer) -> None:
        super().__init__()
        self.stopper, self.trainer, self.is_early_stopper = stopper, trainer, isinstance(stopper, EarlyStopper)
        #: The epoch of each of the stopper's results.
        self.epochs: list[int] = []
        self._best_weights: _DiskSnapshot | None = None
        if self.is_early_stopper:  # result callbacks run before the stopper decides to stop and loads other weights
            stopper.result_callbacks = [self._record_result, *stopper.result_callbacks]
            self._evaluator, stopper.evaluator = stopper.evaluator, _create_single_metric_evaluator(stopper)

    def _record_result(self, stopper: EarlyStopper, result: float, epoch: int) -> None:
        self.epochs.append(epoch)
        # The stopper's `best_metric` ignores improvements below its `relative_delta`.
        if result == (max if stopper.larger_is_better else min)(stopper.results):
            self._best_weights = _DiskSnapshot(stopper.model.state_dict(), stopper)

    def load_best_weights(self) -> dict[str, Tensor]:
        """Return the model's state dict at the best result, or an empty dict before the first result."""
        return {} if self._best_weights is None else self._best_weights.load()

    def post_epoch(self, epoch: int, epoch_loss: float, **kwargs: Any) -> None:
        """Smooth the embeddings and validate, if due, and reserve as much time for the final validation."""
        timer, start_time = self.trainer.timer, time.monotonic()
        is_final = self.is_early_stopper and (epoch == self.trainer.num_epochs or self.training_loop._should_stop)
        # No time is reserved until the first epoch has ended, so a run that times out in it skips the smoothing.
        if self.is_early_stopper and (timer.reserved_seconds or not timer.timed_out):
            if self.trainer.options.smoothing and (table := self.trainer.get_entity_table()) is not None:
                self._try_smoothing(table)
            timer.reserved_seconds = max(timer.reserved_seconds, time.monotonic() - start_time)
        if self.stopper.should_evaluate(epoch) or is_final:
            should_stop = self.stopper.should_stop(epoch)
            timer.reserved_seconds = time.monotonic() - start_time
            self.training_loop._should_stop |= should_stop or not (is_final or timer.has_time_for_step())

    def _try_smoothing(self, table: Tensor) -> None:
        """Smooth ``table``, shape: (num_entities, dim), and roll it back unless the stopper's metric improves."""
        stopper, validation = self.stopper, self.stopper.evaluation_triples_factory.mapped_triples
        sample = validation[:: math.ceil(len(validation) / _NUM_SMOOTHING_TRIPLES)]
        options = {"additional_filter_triples": stopper.training_triples_factory.mapped_triples, "use_tqdm": False}

        def compute_signed_metric() -> float:
            metric = stopper.evaluator.evaluate(stopper.model, sample, **options).get_metric(stopper.metric)
            return metric if stopper.larger_is_better else -metric

        baseline, snapshot = compute_signed_metric(), _DiskSnapshot(table, stopper)
        self.trainer.smoother.smooth_embeddings_(table)
        stopper.model.post_parameter_update()
        if compute_signed_metric() <= baseline:
            table.copy_(snapshot.load())
            stopper.model.post_parameter_update()

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint entries of the stopper and the best weights."""
        best = {"weights": dict(self.load_best_weights()), "epochs": self.epochs}
        return {"stopper_dict": self.stopper.get_summary_dict(), "best": best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the entries of :meth:`state_dict`."""
        self.epochs, weights = state["best"]["epochs"], state["best"]["weights"]
        if state["stopper_dict"]:
            self.stopper._write_from_summary_dict(**state["stopper_dict"])
        if weights and self.is_early_stopper:
            self._best_weights = _DiskSnapshot(weights, self.stopper)
            torch.save(weights, self.stopper.best_model_path)  # the stopper loads this file when it ends the run

    def close(self) -> None:
        """Detach from the stopper, and delete the temporary files."""
        self._best_weights = None
        if self.is_early_stopper:
            self.stopper.evaluator = self._evaluator
            self.stopper.result_callbacks.remove(self._record_result)
            if self.stopper.clean_up_checkpoint:
                self.stopper.best_model_path.unlink(missing_ok=True)


def _create_single_metric_evaluator(stopper: EarlyStopper) -> Any:
    """Copy the stopper's evaluator with only the stopper's metric. On a GPU the others take longer than the ranking.

    :return: the unchanged evaluator if a tracker or a subclass of the stopper may read the other metrics.
    """
    evaluator, tracker = stopper.evaluator, stopper.result_tracker
    trackers = tracker.trackers if isinstance(tracker, MultiResultTracker) else [tracker] if tracker else []
    is_logged = any(getattr(x, "store_metrics", True) for x in trackers)  # false for the pipeline's internal tracker
    is_standard = type(stopper).should_stop in (EarlyStopper.should_stop, SampledEarlyStopper.should_stop)
    if is_standard and not is_logged and isinstance(evaluator, FastRankBasedEvaluator):
        evaluator, key = copy(evaluator), evaluator.metric_result_cls.string_or_key_to_key(stopper.metric).metric
        evaluator.metrics = [metric for metric in evaluator.metrics if metric.key == key]
    return evaluator
