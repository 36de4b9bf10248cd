"""Training on a graph: read, tune, train, calibrate, evaluate, learn the held-out triples, and store."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pykeen.datasets import Dataset
from pykeen.pipeline import PipelineResult
from pykeen.stoppers import EarlyStopper, stopper_resolver
from torch import Tensor

from ..data.graphs import GraphFiles, load_dataset
from ..data.reader import read_triples
from ..graph import Graph, GraphStatistics
from ..inference.calibration import calibrate, encode_negatives
from ..migrations.checkpoints import read_format_1_settings
from ..migrations.splits import restore_format_1_split
from ..models import GraphModel
from ..recipes import create_settings, get_model_class, merge_settings, recipe
from ..training.checkpoints import compute_fingerprint
from ..utils import distributed, resolve_device
from .directory import CHECKPOINT_FILE, METRICS_FILE, STUDY_FILE, ModelDirectory, lock_directory, run_on_main_process
from .evaluation import compute_test_metrics
from .resuming import run_resumable_pipeline
from .tune import tune_settings
from .update import BEFORE_UPDATE, update

logger = logging.getLogger(__name__)


def train(
    graph: Any,
    output_directory: str | Path,
    model: Any = "UniBi",
    seed: int = 0,
    trials: int = 0,
    overwrite: bool = False,
    reading: Mapping[str, Any] | None = None,
    evidence: bool = True,
    negatives: Any = None,
    learn_held_out: bool | None = None,
    **changes: Any,
) -> dict[str, Any]:
    """Train by the :func:`recipe`, and store the model, its metrics and a config that repeats the run.

    After an interruption, the same call resumes.

    :param graph: a file, a directory of splits, a DataFrame, or a PyKEEN dataset or its name.
    :param model: a model's name or class.
    :param trials: the number of settings that Optuna first tries on validation data.
    :param overwrite: whether an existing model is replaced, once the new one is complete.
    :param reading: the options of :func:`read_triples`.
    :param evidence: whether to fit the reranker, which orders the answers if it helps in cross-validation.
    :param negatives: triples that are known to be false, or a file of them, as :func:`calibrate` takes them.
    :param learn_held_out: whether the model learns the validation and test triples after it is evaluated. By default
        it learns those that were drawn from the graph, and not the user's own splits.
    :param changes: as :func:`recipe` takes them.
    :return: the test metrics.
    """
    path, cls, reading = Path(output_directory), get_model_class(model), dict(reading or {})
    distributed.init_process_group()
    if trials and distributed.get_world_size() > 1:
        raise ValueError("Tuning runs in one process; train with several workers afterwards.")
    resolve_device(changes.get("device"))
    if distributed.broadcast_object(path.is_dir()):  # fail before a large graph is read, without creating anything
        with lock_directory(path) as directory:
            _require_no_model(directory, overwrite or distributed.broadcast_object(directory.get_interrupted_run()))
    dataset = load_dataset(graph, **reading)
    if stored_settings := run_on_main_process(lambda: read_format_1_settings(path / CHECKPOINT_FILE, cls.__name__)):
        changes = merge_settings(stored_settings, changes)
        restore_format_1_split(dataset)
    _log_dataset(dataset)
    arguments, source = recipe(cls, dataset, evidence=evidence, **changes), _describe_source(graph, dataset, reading)
    negatives = None if negatives is None else _read_negatives(negatives, dataset, reading)
    splits = [compute_fingerprint(split) for split in (dataset.training, dataset.validation, dataset.testing) if split]
    options = evidence, learn_held_out, negatives is not None and negatives.tolist()
    run_id = hashlib.sha256(repr((cls.__name__, seed, trials, changes, options, source, splits)).encode()).hexdigest()
    with lock_directory(path) as directory:
        if distributed.broadcast_object(directory.get_interrupted_run()) == run_id:  # it was killed after its commit
            run_on_main_process(directory.clear_run_marker)
            return run_on_main_process(lambda: directory.read_json(METRICS_FILE))
        _require_no_model(directory, overwrite)
        if trials:
            base = recipe(cls, dataset, **changes)
            scratch = create_scratch_settings(base, directory.scratch_directory)
            changes = merge_settings(changes, tune_settings(base, trials, seed, path / STUDY_FILE, scratch))
            arguments = recipe(cls, dataset, evidence=evidence, **changes)
        arguments = merge_settings(arguments, create_scratch_settings(arguments, directory.scratch_directory))
        result = run_resumable_pipeline(arguments | {"random_seed": seed}, path / CHECKPOINT_FILE, overwrite)
        metrics = _evaluate_run(result, dataset, negatives)
        if _learn_held_out(result.model, dataset, learn_held_out, changes):
            metrics["describes"] = BEFORE_UPDATE
        result.model.fit_analysis()
        settings = create_settings(cls, GraphStatistics.from_graph(dataset.training), evidence, **changes)
        if arguments["stopper"] is None:
            del settings["stopper"], settings["stopper_kwargs"]
        metadata = {"title": f"{cls.__name__}, trained by itoe-unibi"}
        config = {"metadata": metadata, "pipeline": source | settings | {"random_seed": seed}}
        directory.commit(result.model, metrics, config, run_id)
    return metrics


def _require_no_model(directory: ModelDirectory, may_replace: bool) -> None:
    if distributed.broadcast_object(directory.has_model()) and not may_replace:
        raise FileExistsError(f"{directory.path} already holds a model. Choose another directory, or pass --overwrite.")


def create_scratch_settings(arguments: dict[str, Any], scratch_directory: Path) -> dict[str, Any]:
    """Return the changes that keep the stopper's weights out of PyKEEN's cache, where a killed run would leave them."""
    if not issubclass(stopper_resolver.lookup(arguments["stopper"]), EarlyStopper):
        return {}
    path = scratch_directory / f"best-weights-{distributed.get_rank()}.pt"
    return {"stopper_kwargs": {"best_model_path": path} | (arguments["stopper_kwargs"] or {})}


def _log_dataset(dataset: Dataset) -> None:
    sizes = [getattr(split, "num_triples", 0) for split in (dataset.training, dataset.validation, dataset.testing)]
    counts = sum(sizes), dataset.num_entities, dataset.training.real_num_relations, *sizes
    message = "Read %s triples of %s entities and %s relations: %s to train, %s to validate and %s to test."
    logger.info(message, *(f"{count:,}" for count in counts))


def _read_negatives(negatives: Any, dataset: Dataset, reading: dict[str, Any]) -> Tensor:
    """Return ids of shape (n, 3). They are validated before training, so that an error loses no work."""
    negatives = read_triples(negatives, **reading) if isinstance(negatives, str | Path) else negatives
    validation = [dataset.validation.mapped_triples] if dataset.validation else []
    return encode_negatives(Graph.from_factory(dataset.training).with_held_out(*validation), negatives)


def _describe_source(graph: Any, dataset: Dataset, reading: dict[str, Any]) -> dict[str, Any]:
    """Return a config's entries for the dataset. One that was given as an object has no path."""
    options = {"create_inverse_triples": True}
    if isinstance(dataset, GraphFiles):
        path = str(Path(graph).resolve()) if isinstance(graph, str | Path) else None
        return {"dataset": "GraphFiles", "dataset_kwargs": {"path": path, **reading, **options}}
    return {"dataset": type(dataset).__name__, "dataset_kwargs": options}


def _evaluate_run(result: PipelineResult, dataset: Dataset, negatives: Tensor | None) -> dict[str, Any]:
    """Calibrate the model, with any ``negatives`` of shape (n, 3), and return its metrics and training history."""
    model, test = result.model, dataset.testing.mapped_triples
    if not model.graph.index.contains(model.state.validation).all():
        calibrate(model, negatives=negatives)
    model.state = model.state.with_held_out(test)
    validation = {"epochs": result.training_loop.validation_epochs, "mrr": getattr(result.stopper, "results", [])}
    history = {"training_seconds": round(result.train_seconds, 1), "losses": result.losses, "validation": validation}
    return compute_test_metrics(model, test) | {"describes": "the stored model"} | history


def _learn_held_out(model: GraphModel, dataset: Dataset, requested: bool | None, changes: dict[str, Any]) -> bool:
    """Update the model with the held-out splits that are requested or were drawn. Returns whether there were any."""
    drawn = getattr(dataset, "sampled_splits", [] if dataset.validation else ["valid"])
    splits = {"valid": model.state.validation, "test": dataset.testing.mapped_triples}
    parts = [x for name, x in splits.items() if len(x) and (name in drawn if requested is None else requested)]
    if parts:
        logger.info("Learning the %s held-out triples too.", f"{sum(map(len, parts)):,}")
        update(model, torch.cat(parts), **{name: x for name, x in changes.items() if name != "model_kwargs"})
    return bool(parts)
