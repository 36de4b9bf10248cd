"""A pipeline run that resumes from the checkpoint in a model directory."""

import logging
from pathlib import Path
from typing import Any

from pykeen.datasets import EagerDataset
from pykeen.pipeline import PipelineResult, pipeline
from pykeen.training.training_loop import CheckpointMismatchError

from ..data.labelled import clone_factory
from ..recipes import merge_settings
from ..utils import read_tree
from .directory import run_on_main_process

logger = logging.getLogger(__name__)


def run_resumable_pipeline(arguments: dict[str, Any], checkpoint: Path, overwrite: bool) -> PipelineResult:
    """Run PyKEEN's pipeline with checkpoints, and without its evaluation on the test split.

    :param arguments: the arguments of ``pipeline``.
    :param checkpoint: the checkpoint file, which is resumed if it exists.
    :param overwrite: whether to delete a checkpoint that is corrupted or has different settings, and restart.
    :return: the pipeline's result. Its test metrics are meaningless.
    :raises ValueError: if the checkpoint cannot be resumed and ``overwrite`` is false.
    """
    training, validation = arguments["dataset"].training, arguments["dataset"].validation
    # The pipeline requires a test split. It gets one triple, since the caller evaluates the model itself.
    dataset = EagerDataset(training, clone_factory(training, training.mapped_triples[:1]), validation)
    overrides = {"training_loop_kwargs": {"resume_file": checkpoint}, "evaluation_kwargs": {"use_tqdm": False}}
    arguments = merge_settings(arguments, overrides | {"dataset": dataset})
    run_on_main_process(lambda: _validate_checkpoint(checkpoint, overwrite))
    try:
        return pipeline(**arguments)
    except CheckpointMismatchError as error:
        _discard_checkpoint(checkpoint, overwrite, error)
    return pipeline(**arguments)


def _validate_checkpoint(checkpoint: Path, overwrite: bool) -> None:
    try:
        if checkpoint.is_file():
            read_tree(checkpoint, "checkpoint")
            logger.info("Resuming from %s.", checkpoint)
    except ValueError as error:
        _discard_checkpoint(checkpoint, overwrite, error)


def _discard_checkpoint(checkpoint: Path, overwrite: bool, error: Exception) -> None:
    if not overwrite:
        raise ValueError(f"{error} Pass --overwrite to restart training.") from None
    logger.info("Restarting training, because the checkpoint cannot be resumed: %s", error)
    checkpoint.unlink(missing_ok=True)
