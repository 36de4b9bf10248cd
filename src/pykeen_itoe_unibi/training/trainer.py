"""The epochs of a run: the order of steps and callbacks, the learning rate decay, and the step and time limits."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from pykeen.nn.init import PretrainedInitializer
from pykeen.training.callbacks import TrainingCallback
from pykeen.training.training_loop import NonFiniteLossError
from torch import Tensor

from ..utils import distributed
from .batches import Batch, BatchLoader
from .gradients import is_plain_embedding
from .replay import StaticStep, select_step
from .smoothing import Smoother
from .step import Step
from .timer import Timer


class Trainer:
    """Runs the epochs of one call of ``train``.

    :param step: the eager step.
    :param loader: the training batches.
    :param num_epochs: the number of epochs, which ``max_steps`` may reduce.
    :param timer: the run's timer.
    :param has_callbacks: whether a callback or a scheduler could change the operations of a step.
    """

    def __init__(self, step: Step, loader: BatchLoader, num_epochs: int, timer: Timer, has_callbacks: bool) -> None:
        self.model, self.optimizer, self.objective = step.model, step.optimizer, step.objective
        self.loader, self.options, self.timer, self._retries_on_oom = loader, loader.options, timer, step.retries_on_oom
        self.num_steps = min(num_epochs * len(loader), self.options.max_steps or math.inf)
        self.num_epochs = math.ceil(self.num_steps / len(loader))
        self.step = select_step(step, loader, self.num_steps, has_callbacks)
        #: Whether the step limit or the time limit has been reached.
        self.is_finished = False

    @cached_property
    def smoother(self) -> Smoother:
        """The smoother of the training graph."""
        return Smoother(self.loader.graph.index, self.loader.device)

    def get_entity_table(self) -> Tensor | None:
        """Get a view of the entity embeddings, shape: (num_entities, dim), if they are a trainable plain table."""
        tables = getattr(self.model, "entity_representations", [])
        weight = next(tables[0].parameters()) if len(tables) and is_plain_embedding(tables[0]) else None
        return weight.detach() if weight is not None and weight.requires_grad else None

    def apply_smooth_start(self) -> None:
        """Initialize the entity embeddings by smoothing, if ``smooth_start`` is set and they are not pretrained."""
        if not self.options.smooth_start or (table := self.get_entity_table()) is None:
            return
        if not isinstance(self.model.entity_representations[0].initializer, PretrainedInitializer):
            self.smoother.initialize_embeddings_(table, self.options.smooth_start)
            distributed.broadcast_tensors([table])  # different processors may round differently

    def run_epoch(self, batches: Iterable[Batch], epoch: int, hooks: TrainingCallback, clipping: list | None) -> float:
        """Run one epoch.

        :param batches: the batches.
        :param epoch: the epoch's number, starting at 1.
        :param hooks: the callbacks, without PyKEEN's optimizer callback.
        :param clipping: the gradient clipping callbacks, or ``None`` to evaluate the loss without updates.
        :return: the mean loss of the batches.
        """
        is_training = clipping is not None
        step = self.step if is_training else Step(self.objective, self.optimizer, self._retries_on_oom)
        if is_training:
            self.model.post_parameter_update()  # clears the representations that R-GCN cached during validation
        if isinstance(step, StaticStep):
            step.start_epoch()
        total = torch.zeros((), device=self.model.device)
        self.timer.start_epoch()
        for i, batch in enumerate(batches):
            hooks.pre_batch()
            loss = step.compute_gradients(batch)
            total += loss
            hooks.on_batch(epoch=epoch, batch=batch, batch_loss=_to_finite_float(loss, epoch) if loss.is_cpu else loss)
            hooks.pre_step()
            step_index = (epoch - 1) * len(self.loader) + i
            with self._decay_learning_rates(min(max(step_index / self.num_steps, self.timer.get_progress()), 1)):
                hooks.post_batch(epoch=epoch, batch=batch)
                if clipping is None:
                    continue
                for callback in clipping:
                    callback.pre_step(epoch=epoch)
                step.update_parameters()
            self.timer.record_step(self.num_steps - step_index - 1, has_warm_up=isinstance(step, StaticStep))
            self.is_finished = step_index + 1 >= self.num_steps or not self.timer.has_time_for_step()
            if self.is_finished:
                break
        if is_training:
            if self.objective.lookup.shards is not None:
                self.objective.lookup.shards.all_gather(self.optimizer)
            self.model.post_parameter_update()  # a replayed update skips this hook
        self.optimizer.zero_grad()
        self.objective.lookup.buffers.clear()
        self.model._free_graph_and_cache()
        return _to_finite_float(total / (i + 1), epoch)

    @contextmanager
    def _decay_learning_rates(self, progress: float) -> Iterator[None]:
        """Scale the learning rates for one step, so that the decay composes with any scheduler."""
        learning_rates = [(group, group["lr"]) for group in self.optimizer.param_groups]
        for group, lr in learning_rates:
            group["lr"] = lr * (1 - progress * (self.options.lr_decay == "linear"))
        try:
            yield
        finally:
            for group, lr in learning_rates:
                group["lr"] = lr


def _to_finite_float(loss: Tensor, epoch: int) -> float:
    """Convert a loss of shape () to a float, or raise a ``NonFiniteLossError``."""
    if not math.isfinite(value := loss.item()):
        advice = "Try a lower learning rate, a stronger regularizer or gradient_clipping_max_norm."
        raise NonFiniteLossError(f"Training diverged in epoch {epoch}: the loss is {value}. {advice}")
    return value
