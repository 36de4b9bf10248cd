"""Comparison of this package's models with PyKEEN's baselines, under one protocol and an equal time budget."""

import difflib
import logging
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
from pykeen.models import RGCN, Model, model_resolver
from pykeen.pipeline import PipelineResult, pipeline

from ..data.graphs import load_dataset
from ..data.labelled import clone_factory
from ..models import GraphModel
from ..recipes import merge_settings, recipe
from ..utils import require_count, require_positive, require_within, resolve_device
from .budget import limit_training_time
from .train import create_scratch_settings

logger = logging.getLogger(__name__)

_N3 = {"weight": 0.02}
#: The ``model_kwargs`` of the default baselines; any other model keeps PyKEEN's defaults. The distance-based models are
#: small, because PyKEEN scores them without a matrix product and few of their steps fit in a time budget.
_BASELINES: dict[str, dict[str, Any]] = {
    "TransE": dict(embedding_dim=64),
    "RotatE": dict(embedding_dim=32),
    "ComplEx": dict(embedding_dim=128, entity_initializer="xavier_normal", regularizer="N3", regularizer_kwargs=_N3),
    "QuatE": dict(embedding_dim=32, entity_regularizer="N3", entity_regularizer_kwargs=_N3),
    "MuRE": dict(embedding_dim=32),
}
_METRICS = ["mrr", "hits@1", "hits@3", "hits@10"]
#: The cost columns, and the number of decimals that each is printed with.
_COSTS = {"parameters": 0, "epochs": 0, "training_seconds": 1, "total_seconds": 1}
_COLUMNS = ["model", *_METRICS, *_COSTS, "seeds", *(f"{name}_std" for name in _METRICS), "still_improving", "error"]


def compare(
    graph: Any,
    seconds: float = 60,
    models: Sequence[str | type[Model]] | None = None,
    seed: int = 0,
    device: str | None = None,
    seeds: int | Sequence[int] = 1,
) -> pd.DataFrame:
    """Train and evaluate several models with an equal time budget.

    All models train with inverse triples, the cross-entropy loss, and a learning rate that decays to zero at the time
    limit.

    :param graph: a PyKEEN dataset or its name, or a file, directory or DataFrame of triples.
    :param seconds: the time limit for the training and validation of one run.
    :param models: PyKEEN model names or classes. Defaults to every registered ``GraphModel``, followed by TransE,
        RotatE, ComplEx, QuatE and MuRE.
    :param seed: the first random seed, if ``seeds`` is a count.
    :param device: the torch device. Defaults to a GPU if one is available.
    :param seeds: the random seeds, or the number of consecutive seeds.
    :return: one row per model, with the mean and standard deviation of its test metrics over the seeds, its parameter
        count and its run time. ``still_improving`` marks a model that stopped before it converged, and ``error`` holds
        the exception of a model that failed.
    """
    require_positive("seconds", seconds)
    torch_device = resolve_device(device)
    if models is None:  # the default model of `train` comes first
        names = [cls.__name__ for cls in model_resolver if issubclass(cls, GraphModel)]
        models = [*sorted(names, key=lambda name: (name != "UniBi", name)), *_BASELINES]
    classes = [_resolve_model_class(model) for model in ([models] if isinstance(models, str | type) else models)]
    if not isinstance(seeds, Iterable):
        require_count("seeds", seeds)
        seeds = range(seed, seed + seeds)
    seeds = list(dict.fromkeys(seeds))
    if not classes or not seeds:
        raise ValueError("models and seeds must not be empty.")
    for run_seed in seeds:
        require_count("seed", run_seed, 0)
        require_within("seed", run_seed, 0, 2**32 - 1)
    dataset, rows = load_dataset(graph), []
    if not dataset.testing.num_triples:
        raise ValueError("The graph is too small to hold out test triples.")
    for model in classes:
        logger.info("Training %s for up to %g seconds per seed.", model.__name__, seconds)
        try:
            arguments = limit_training_time(seconds, _create_arguments(model, dataset), torch_device)
            row = _aggregate_runs(pd.DataFrame(_measure_run(arguments, int(x), torch_device) for x in seeds))
        except Exception as error:  # a third-party model may raise any exception
            row = {"seeds": 0, "still_improving": False, "error": " ".join(f"{type(error).__name__}: {error}".split())}
            logger.warning("Training %s failed. %s", model.__name__, row["error"])
        rows.append({"model": model.__name__} | row)
    return pd.DataFrame(rows, columns=_COLUMNS)


def _resolve_model_class(model: str | type[Model]) -> type[Model]:
    try:
        return model_resolver.lookup(model if isinstance(model, type) else str(model).strip() or "?")
    except KeyError, TypeError:
        names = {cls.__name__.lower(): cls.__name__ for cls in model_resolver}
        matches = ", ".join(names[name] for name in difflib.get_close_matches(str(model).lower(), names))
        hint = f"Nearest: {matches}." if matches else "`pykeen ls models` lists the models."
        raise ValueError(f"Unknown model {model!r}. {hint}") from None


def _create_arguments(model: type[Model], dataset: Any) -> dict[str, Any]:
    """Return the arguments of ``pipeline``. A baseline takes its epochs and early stopping from ItôE's recipe."""
    if issubclass(model, GraphModel):
        return recipe(model, dataset)
    arguments: dict[str, Any] = recipe("ItoE", dataset) | {"regularizer": None, "regularizer_kwargs": None}
    arguments |= {"model_kwargs": _BASELINES.get(model.__name__, {}), "training_loop_kwargs": {"num_candidates": 256}}
    arguments |= {"model": model, "optimizer_kwargs": {"lr": 0.03 if model.__name__ in _BASELINES else 0.01}}
    arguments["training_kwargs"]["batch_size"] = min(arguments["training_kwargs"]["batch_size"], 1024)
    if issubclass(model, RGCN):  # R-GCN adds inverse edges itself
        training = arguments["dataset"].training
        arguments["dataset"].training = clone_factory(training, training.mapped_triples, inverse=False)
    return arguments


def _measure_run(arguments: dict[str, Any], seed: int, device: torch.device) -> dict[str, Any]:
    """Train and evaluate one model with one seed, and return its metrics and costs."""
    start_time = time.monotonic()
    with TemporaryDirectory() as scratch_directory:
        arguments = merge_settings(arguments, create_scratch_settings(arguments, Path(scratch_directory)))
        result = pipeline(**arguments, random_seed=seed, device=device, use_tqdm=False)
    costs = (result.model.num_parameters, len(result.losses), result.train_seconds, time.monotonic() - start_time)
    metrics = {name: result.get_metric(name) for name in _METRICS}
    return metrics | dict(zip(_COSTS, costs, strict=True)) | {"still_improving": _is_still_improving(result)}


def _is_still_improving(result: PipelineResult) -> bool:
    """Return whether a run was cut off while its last validation result was its best.

    A ``GraphModel`` that finishes its recipe has converged. A baseline's epoch count was not tuned for it, so it can be
    cut off without a timeout.
    """
    timed_out = result.training_loop.timed_out
    if not timed_out and isinstance(result.model, GraphModel):
        return False
    history = getattr(result.stopper, "results", [])
    return history[-1] > max(history[:-1]) if len(history) > 1 else timed_out


def _aggregate_runs(runs: pd.DataFrame) -> dict[str, Any]:
    """Reduce a table with one row per seed to means and standard deviations."""
    row = runs.mean().to_dict() | runs[_METRICS].std().add_suffix("_std").to_dict()
    counts = {name: round(row[name]) for name in ("parameters", "epochs")}
    return row | counts | {"seeds": len(runs), "still_improving": bool(runs.still_improving.any())}


def format_comparison(table: pd.DataFrame) -> str:
    """Format a comparison for a terminal.

    :param table: the result of ``compare``.
    :return: aligned text, with each metric as mean±std and any error or remark at the end of its row.
    """
    cells = table[["model"]].copy()
    for name, decimals in (dict.fromkeys(_METRICS, 3) | _COSTS).items():
        cells[name] = table[name].map(f"{{:.{decimals}f}}".format, na_action="ignore").astype("string")
    for name in _METRICS:
        cells[name] += table[f"{name}_std"].map("±{:.3f}".format, na_action="ignore").astype("string").fillna("")
    remarks = table["error"].astype("string").fillna("").mask(table.still_improving, "cut off while still improving")
    lines = cells.fillna("-").to_string(index=False).splitlines()
    return "\n".join(f"{line}  {remark}".rstrip() for line, remark in zip(lines, ["", *remarks], strict=True))
