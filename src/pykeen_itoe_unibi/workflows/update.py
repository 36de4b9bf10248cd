"""Changing a trained model: further triples, entities and relations, or a new calibration."""

import json
import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ..data.reader import read_triples
from ..graph import ROLES, Graph, GraphStatistics, normalize_label, to_label_array
from ..inference.calibration import calibrate
from ..integration.fine_tuning import fine_tune_model
from ..models import GraphModel
from ..recipes import create_settings
from ..storage import copy_to_graph
from .directory import edit_stored_model

logger = logging.getLogger(__name__)

#: The value of ``describes`` in the metrics of an updated model.
BEFORE_UPDATE = "the model as it was first trained, before it learned further triples"


def update(
    model: GraphModel,
    triples: Any = (),
    remove: Any = (),
    seed: int = 0,
    reading: Mapping[str, Any] | None = None,
    **changes: Any,
) -> pd.DataFrame:
    """Add and remove training triples, and fine-tune the model.

    A copy is fine-tuned and adopted at the end, so an error or an interruption leaves the model unchanged.

    :param triples: with ``remove``, rows of labels, a triples factory, a DataFrame or a file.
    :param reading: the options of :func:`read_triples`.
    :param changes: to the recipe's training settings, as :func:`recipe` takes them.
    :return: one row that counts the changes.
    """
    start_time, old_graph = time.monotonic(), model.graph
    added_rows, removed_rows = (_read_rows(old_graph, source, reading or {}) for source in (triples, remove))
    removed = old_graph.encode_triples(removed_rows, allow_unknown=True)
    removed = removed[(removed >= 0).all(1) & old_graph.known_index.contains(removed)].unique(dim=0)
    graph = old_graph.with_triples(added_rows, removed)
    if conflicts := graph.build_index(removed).contains(graph.encode_triples(added_rows)).nonzero().flatten().tolist():
        raise ValueError(f"The triple {tuple(added_rows[conflicts[0]])} is both to be added and to be removed.")
    if not len(graph.triples):
        raise ValueError("No training triple would remain.")
    if (num_absent := len(set(map(tuple, removed_rows))) - len(removed)) > 0:
        logger.warning("%s of the triples to remove are not in the graph.", num_absent)
    added = graph.triples[len(old_graph.triples) - int(old_graph.index.contains(removed).sum()) :]
    if len(added) or len(removed):
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            torch.manual_seed(seed + len(graph.triples))
            model.adopt(_fine_tune_copy(model, graph, added, len(removed), changes))
    counts = {"triples_added": len(added), "triples_removed": len(removed)}
    counts["new_entities"] = len(graph.entities) - len(old_graph.entities)
    counts |= {"new_relations": len(graph.relations) - len(old_graph.relations), "triples": len(graph.triples)}
    return pd.DataFrame([counts]).assign(seconds=round(time.monotonic() - start_time, 1))


def _read_rows(graph: Graph, source: Any, reading: Mapping[str, Any]) -> Any:
    """Return labelled triples of shape (n, 3)."""
    if isinstance(source, str | Path) or (isinstance(source, pd.DataFrame) and not set(ROLES) <= set(source.columns)):
        return read_triples(source, **reading)
    if isinstance(source, pd.DataFrame) and len(source):  # such as a table of discoveries
        return read_triples(source[list(ROLES)], ROLES)
    rows = graph.decode_triples(source) if isinstance(source, Tensor) else to_label_array(source)
    if any(pd.isna(label) or not normalize_label(str(label)) for label in rows.ravel()):
        raise ValueError("A triple has a blank head, relation or tail.")
    return rows


def _fine_tune_copy(model: GraphModel, graph: Graph, added: Tensor, num_removed: int, changes: Any) -> GraphModel:
    """Return a copy for ``graph``, which ends with the ``added`` triples, of shape (n, 3)."""
    settings, old = create_settings(type(model), GraphStatistics.from_graph(graph), **changes), model.state
    objective = {name: settings.get(name) for name in ("loss", "loss_kwargs", "regularizer", "regularizer_kwargs")}
    copy = copy_to_graph(model, graph, **objective)
    fine_tune_model(copy, old.graph, added, num_removed, settings)
    copy.state = replace(old, graph=graph, validation=old.validation[graph.held_out_index.contains(old.validation)])
    if old.reranker and old.calibrator:  # the features are refreshed, and the networks are not fitted again
        reranker = old.reranker.with_graph(graph, copy.get_entity_vectors())
        copy.state = copy.state.with_fit(reranker, old.calibrator.with_graph(graph))
    return copy


def update_directory(directory: Path, triples: Any, remove: Any, device: str | None, **options: Any) -> pd.DataFrame:
    """Update a stored model, with the training settings of its config."""
    with edit_stored_model(directory, device) as (model, metrics, config):
        prefixes = "loss", "regularizer", "optimizer", "training"
        changes = {name: x for name, x in config.get("pipeline", {}).items() if name.startswith(prefixes)}
        summary = update(model, triples, remove, **options, **changes)
        if summary.triples_added[0] or summary.triples_removed[0]:
            updates = [*metrics.get("updates", []), *json.loads(summary.to_json(orient="records"))]
            metrics |= {"describes": BEFORE_UPDATE, "updates": updates}
    return summary


def calibrate_directory(
    directory: Path, validation: Any, negatives: Any, evidence: bool | None, device: str | None
) -> None:
    """Calibrate a stored model, and remove the metrics that no longer describe it."""
    with edit_stored_model(directory, device) as (model, metrics, _):
        was_reranking = model.is_reranking()
        calibrate(model, validation, negatives=negatives, evidence=evidence)
        for name in ("reliability", "calibration_error"):
            metrics.pop(name, None)
        if metrics and (was_reranking or model.is_reranking()):
            metrics["describes"] = "the model as it was first trained, before its reranker was fitted again"
