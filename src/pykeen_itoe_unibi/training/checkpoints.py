"""Checkpoints, from which a run resumes with the same batches, random numbers and optimizer state."""

import hashlib
import logging
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from pykeen.training.training_loop import CheckpointMismatchError, _get_lr_scheduler_kwargs
from pykeen.triples import CoreTriplesFactory

from ..migrations.checkpoints import migrate_checkpoint
from ..utils import FORMAT_VERSION, distributed, read_tree, write_atomically, write_tree
from .trainer import Trainer

logger = logging.getLogger(__name__)

#: Without ``random_seed``, PyKEEN's pipeline generates a 32-bit seed, which is indistinguishable from an explicit one.
#: A seed of at least this value counts as generated, and is replaced by the checkpoint's.
_MIN_GENERATED_SEED = 2**20
#: Options that may change when a run resumes, or that are compared as part of the optimizer.
_EXCLUDED_OPTIONS = ("resume_file", "max_seconds", "replay", "compile", "relation_lr_factor", "network_lr_factor")


def compute_fingerprint(factory: CoreTriplesFactory) -> str:
    """Compute the SHA-256 digest of a factory's triples."""
    return hashlib.sha256(factory.mapped_triples.cpu().contiguous().numpy().data).hexdigest()


class Checkpointer:
    """Saves and loads the state of a run. With several workers, only the main process accesses the file.

    :param trainer: the run.
    :param factory: the training triples.
    :param optimizer_kwargs: the hyperparameters that the optimizer was created with.
    :param scheduler: the learning rate scheduler, or ``None``.
    :raises ValueError: if the workers have different triples or settings.
    """

    def __init__(self, trainer: Trainer, factory: CoreTriplesFactory, optimizer_kwargs: dict, scheduler: Any) -> None:
        self.model, self.optimizer, self.scheduler = trainer.model, trainer.optimizer, scheduler
        loss, options = self.model.loss, trainer.options
        setup = {
            "model": self.model,
            "triples": compute_fingerprint(factory),
            "batch_size": trainer.loader.batch_size,
            "reduction": None if loss.reduction == "mean" else loss.reduction,
            "pos_weight": None if getattr(loss, "pos_weight", None) is None else float(loss.pos_weight),
            "optimizer": (type(self.optimizer).__name__, optimizer_kwargs, options.lr_factors),
            "lr_scheduler": scheduler and (type(scheduler).__name__, _get_lr_scheduler_kwargs(scheduler)),
        } | {name: value for name, value in asdict(options).items() if name not in _EXCLUDED_OPTIONS}
        if options.resume_file is not None:  # with checkpoint_name, PyKEEN restores the seed and allows more epochs
            setup["num_epochs"] = trainer.num_epochs
            if (self.model._random_seed or 0) < _MIN_GENERATED_SEED:
                setup["random_seed"] = self.model._random_seed
        #: The settings that must not change between a checkpoint and the run that resumes it.
        self.setup = {name: repr(value) for name, value in setup.items()}
        if distributed.broadcast_object(self.setup) != self.setup:
            raise ValueError("The workers have different triples or settings.")
        self._first_format, self._next_save_time = FORMAT_VERSION, 0.0

    def is_save_due(self) -> bool:
        """Return whether another checkpoint keeps the time for saving below a twentieth of the total."""
        return time.monotonic() >= self._next_save_time

    def save(self, path: Path, loop_state: dict[str, Any]) -> None:
        """Write a checkpoint atomically. Only the main process calls this.

        :param path: a ``.safetensors`` file contains no pickle. Any other is a torch file, which PyKEEN can open.
        :param loop_state: the entries of the training loop and its stopper.
        """
        start_time, device = time.monotonic(), self.model.device
        cuda_state = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
        state = loop_state | {
            "setup": self.setup | {"random_seed": repr(self.model._random_seed)},
            "first_format": self._first_format,
            "random_seed": self.model._random_seed,
            "random_state": {"cpu": torch.get_rng_state()} | cuda_state,
            "model_state_dict": self.model.state_dict(),
            "optimizer_state_dict": self.optimizer.state_dict(),
            "lr_scheduler_state_dict": self.scheduler and self.scheduler.state_dict(),
        }
        if path.suffix == ".safetensors":
            write_tree(path, "checkpoint", state)
        else:
            with write_atomically(path) as temporary_path:
                torch.save(state, temporary_path)
        self._next_save_time = time.monotonic() + 20 * (time.monotonic() - start_time)

    def load(self, path: Path) -> dict[str, Any] | None:
        """Restore the model, the optimizer, the scheduler and the random state.

        :param path: the checkpoint file.
        :return: all entries of the checkpoint, or ``None`` if the file does not exist.
        :raises CheckpointMismatchError: if the checkpoint was written with different settings.
        """
        state = None
        if distributed.is_main_process() and path.is_file():
            is_pickle = path.suffix != ".safetensors"
            state = torch.load(path, "cpu", weights_only=False) if is_pickle else read_tree(path, "checkpoint")
        if (state := distributed.broadcast_object(state)) is None:
            return None
        state = migrate_checkpoint(state)
        if changed := ", ".join(name for name, x in self.setup.items() if state["setup"].get(name, "None") != x):
            raise CheckpointMismatchError(f"{path} has different settings ({changed}). Restore them, or delete it.")
        if self.model._random_seed != state["random_seed"]:
            logger.warning("Using the checkpoint's random_seed=%s.", state["random_seed"])
        self.model._random_seed, self._first_format = state["random_seed"], state["first_format"]
        self.model.load_state_dict(state["model_state_dict"])
        # JSON converts integer keys to strings: the optimizer's parameter indices, and the milestones of MultiStepLR.
        moments = {int(index): values for index, values in state["optimizer_state_dict"]["state"].items()}
        self.optimizer.load_state_dict(state["optimizer_state_dict"] | {"state": moments})
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["lr_scheduler_state_dict"] | _get_lr_scheduler_kwargs(self.scheduler))
        torch.set_rng_state(state["random_state"]["cpu"])
        if self.model.device.type == "cuda" and "cuda" in state["random_state"]:
            torch.cuda.set_rng_state(state["random_state"]["cuda"], self.model.device)
        return state
