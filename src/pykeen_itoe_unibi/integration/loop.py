"""The adapter between PyKEEN's ``TrainingLoop`` and :class:`~pykeen_itoe_unibi.training.trainer.Trainer`."""

import logging
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from pykeen.losses import CrossEntropyLoss, MarginRankingLoss
from pykeen.stoppers import NopStopper
from pykeen.training import TrainingLoop
from pykeen.training.callbacks import MultiTrainingCallback, OptimizerTrainingCallback, TrainingCallback
from pykeen.training.training_loop import _get_lr_scheduler_kwargs
from pykeen.triples import CoreTriplesFactory

from ..graph import Graph
from ..training.batches import Batch, BatchLoader, TripleWeighter
from ..training.checkpoints import Checkpointer
from ..training.objective import Objective
from ..training.optimizers import create_optimizer
from ..training.options import TrainingOptions
from ..training.step import Step
from ..training.timer import Timer
from ..training.trainer import Trainer
from ..utils import distributed, require_count, retain_freed_memory
from .stopping import ValidationCallback

logger = logging.getLogger(__name__)


class OneVsAllTrainingLoop(TrainingLoop):
    """Trains each triple, in both directions, against all entities or a sample of negatives that the batch shares.

    :param triple_weighter: maps triples, shape: (num_triples, 3), to their weights in the loss and the regularization
        term, shape: (num_triples,). By default all weights are 1.
    :param kwargs: the arguments of PyKEEN's ``TrainingLoop``, and the fields of ``TrainingOptions``, such as
        ``num_candidates`` or ``max_seconds``.
    :raises ValueError: if an option is invalid, or the model's loss is not supported.
    """

    optimizer: Any
    lr_scheduler: Any
    losses_per_epochs: list[float]
    _epoch: int

    hpo_default = {
        "num_epochs": {"type": int, "low": 10, "high": 100, "q": 10},
        "batch_size": {"type": int, "low": 8, "high": 11, "scale": "power_two"},
    }

    def __init__(self, *, triple_weighter: TripleWeighter | None = None, **kwargs: Any) -> None:
        options = TrainingOptions(**{x.name: kwargs.pop(x.name) for x in fields(TrainingOptions) if x.name in kwargs})
        if kwargs.get("loss_weighter") is not None:
            raise ValueError("The OneVsAll loop does not support loss_weighter; use frequency_weighting.")
        distributed.init_process_group()
        if distributed.get_world_size() > 1 and kwargs["model"].device == torch.device("cuda:0"):
            kwargs["model"].cuda()  # the pipeline moved the model before this worker selected its GPU
        super().__init__(**kwargs)
        # The pipeline's default loss has margin=1, and HPO samples the margin of a model's default loss.
        loss = self.model.loss
        if type(loss) is MarginRankingLoss and (loss.margin == 1 or self.model.loss_default is MarginRankingLoss):
            level = logging.INFO if loss.margin == 1 else logging.WARNING
            logger.log(level, "Training with the cross-entropy instead of the default margin loss.")
            self.model.loss = CrossEntropyLoss()
        self.options, self._weighter, self._seed = options, triple_weighter, 0
        self._optimizer_kwargs = dict(self.optimizer.defaults)
        self._objective = Objective(self.model, options, self.mode)

    def train(
        self, triples_factory: CoreTriplesFactory, num_epochs: int = 1, batch_size: int | None = None, **kwargs: Any
    ) -> list[float] | None:
        """Train the model.

        Afterwards, the attribute ``timed_out`` says whether ``max_seconds`` ended the run, and ``validation_epochs``
        lists the epoch of each of the stopper's results.

        :param triples_factory: the training triples.
        :param num_epochs: the number of epochs.
        :param batch_size: the number of triples per batch, counting each direction as one triple. The default is 256.
        :param kwargs: the other arguments of PyKEEN's ``TrainingLoop.train``, except ``label_smoothing`` and
            ``sampler``.
        :return: the mean loss of each epoch.
        """
        require_count("batch_size", batch_size := 256 if batch_size is None else batch_size)
        if kwargs.get("label_smoothing") or kwargs.get("sampler"):
            raise ValueError("The OneVsAll loop supports neither label_smoothing nor sampler.")
        if self.optimizer is None:
            raise ValueError("The optimizer was cleared; pass clear_optimizer=False to train more than once.")
        if self.options.resume_file is not None and kwargs.get("checkpoint_name"):
            raise ValueError("resume_file and checkpoint_name are mutually exclusive.")
        self._resets_weights = not kwargs.get("continue_training")
        timer = Timer(self.options.max_seconds, logs_estimate=self._resets_weights)
        if self._resets_weights:
            self.model.reset_parameters_()
        if self._resets_weights or not self._epoch:
            self._reset_state()
        callbacks = MultiTrainingCallback(kwargs.pop("callbacks", None), kwargs.pop("callbacks_kwargs", None)).callbacks
        loader = self._create_training_data_loader(triples_factory, batch_size=batch_size)
        step = self._create_step(loader, callbacks, kwargs)
        self._trainer = Trainer(step, loader, num_epochs, timer, has_callbacks=bool(callbacks or self.lr_scheduler))
        self._checkpointer = Checkpointer(self._trainer, triples_factory, self._optimizer_kwargs, self.lr_scheduler)
        self._validation = ValidationCallback(kwargs.pop("stopper", None) or NopStopper(), self._trainer)
        kwargs |= {"continue_training": True, "callbacks": [*callbacks, self._validation]}
        is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        kwargs["use_tqdm"] = distributed.is_main_process() and kwargs.get("use_tqdm", is_interactive)
        try:
            losses = super().train(triples_factory, self._trainer.num_epochs, batch_size, **kwargs)
            if weights := self._validation.load_best_weights():
                self.model.load_state_dict(weights)
        finally:
            self.timed_out, self.validation_epochs = timer.timed_out, self._validation.epochs
            self._validation.close()
            del self._trainer, self._validation, self._checkpointer, step, loader  # frees device memory
        if hasattr(self.model, "finalize_training"):
            self.model.finalize_training()
        return losses

    def _reset_state(self) -> None:
        """Start a new run from the model's current weights."""
        distributed.broadcast_tensors(list(self.model.state_dict().values()))
        self._seed = distributed.broadcast_object(int(torch.randint(2**62, ())))
        self._epoch, self.losses_per_epochs = 0, []
        self.optimizer = create_optimizer(type(self.optimizer), self._optimizer_kwargs, self.model, self.options)
        self.optimizer.state.setdefault(self.optimizer.param_groups[0]["params"][0], {})  # PyKEEN requires a state
        if self.lr_scheduler is not None:
            self.lr_scheduler = type(self.lr_scheduler)(self.optimizer, **_get_lr_scheduler_kwargs(self.lr_scheduler))

    def _create_step(self, loader: BatchLoader, callbacks: list[TrainingCallback], kwargs: dict[str, Any]) -> Step:
        def has_hook(name: str) -> bool:
            return any(getattr(type(x), name) is not getattr(TrainingCallback, name) for x in callbacks)

        objective = self._objective = Objective(self.model, self.options, self.mode)
        # Gradient clipping and other `pre_step` hooks do not support sparse gradients.
        clips = any(value for name, value in kwargs.items() if name.startswith("gradient_clipping"))
        if objective.is_factorized and not (clips or has_hook("pre_step")):
            can_shard = not (has_hook("pre_batch") or has_hook("post_batch"))
            objective.lookup.configure_sparse_updates(self.optimizer, loader, can_shard)
        sub_batch_size = kwargs.get("sub_batch_size") or sys.maxsize
        return Step(objective, self.optimizer, self.automatic_memory_optimization, sub_batch_size)

    @retain_freed_memory()
    def _train(self, **kwargs: Any) -> list[float] | None:
        if (path := self.options.resume_file) is not None:
            self._load_state(path)
            kwargs |= {"save_checkpoints": True, "checkpoint_path": path, "checkpoint_frequency": 0}
        elif (path := kwargs["checkpoint_path"]) and not path.is_file() and distributed.get_world_size() > 1:
            self._load_state(path)  # a collective operation, which PyKEEN called on the workers that see the file
        if getattr(self._validation.stopper, "stopped", False):
            return self.losses_per_epochs
        if self._resets_weights and not self._epoch:
            self._trainer.apply_smooth_start()
        return super()._train(**kwargs)

    def _save_state(self, path: Any, **_: Any) -> None:
        is_required = self._should_stop or self._epoch == self._trainer.num_epochs or path != self.options.resume_file
        if distributed.is_main_process() and (is_required or self._checkpointer.is_save_due()):
            state = {"epoch": self._epoch, "loss": self.losses_per_epochs, "seed": self._seed}
            self._checkpointer.save(Path(path), state | self._validation.state_dict())

    def _load_state(self, path: Any, **_: Any) -> tuple[None, None]:
        if (state := self._checkpointer.load(Path(path))) is not None:
            self._epoch, self.losses_per_epochs, self._seed = state["epoch"], state["loss"], state["seed"]
            self._validation.load_state_dict(state)
        return None, None

    def _create_training_data_loader(self, triples_factory: CoreTriplesFactory, batch_size: int, **_: Any) -> Any:
        triples, graph, weighter = triples_factory.mapped_triples, getattr(self.model, "graph", None), self._weighter
        loader = self._trainer.loader if hasattr(self, "_trainer") else None
        if loader is not None and loader.graph.triples is triples and loader.batch_size == batch_size:
            return loader
        # The model's graph may already have built its index.
        graph = graph if isinstance(graph, Graph) and graph.triples is triples else Graph.from_factory(triples_factory)
        return BatchLoader(graph, batch_size, self.options, self.device, lambda: [self._seed, self._epoch], weighter)

    def _train_epoch(self, batches: Any, callbacks: Any, epoch: int, backward: bool = True, **_: Any) -> float:
        """Run an epoch without PyKEEN's garbage collection. Its EvaluationLoss callback passes ``backward=False``."""
        optimizers = [x for x in callbacks.callbacks if isinstance(x, OptimizerTrainingCallback)]
        hooks = MultiTrainingCallback([x for x in callbacks.callbacks if x not in optimizers])
        loss = self._trainer.run_epoch(batches, epoch, hooks, optimizers[0].pre_step_callbacks if backward else None)
        if backward and self._trainer.is_finished:
            self._should_stop = epoch < self._trainer.num_epochs
        return loss

    @staticmethod
    def _get_batch_size(batch: Batch) -> int:
        return len(batch.heads)

    def _process_batch(self, batch: Batch, start: int, stop: int, *_: Any, **__: Any) -> torch.Tensor:
        """Compute the loss of the queries from ``start`` to ``stop``. shape: ()."""
        return self._objective(batch.select_queries(slice(start, stop)))

    def _slice_size_search(self, **_: Any) -> int:
        raise MemoryError("The model does not fit in memory: reduce batch_size, num_candidates or embedding_dim.")
