"""Fitting a model's probabilities, and measuring their calibration."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..graph import Graph, to_triples
from ..models import GraphModel
from ..reranking import MIN_CALIBRATION_TRIPLES, Calibrator, sample_queries
from ..scoring import CandidateFilter, select_top_k
from .context import InferenceContext

logger = logging.getLogger(__name__)


def calibrate(
    model: GraphModel, validation: Any = None, known: Any = None, negatives: Any = None, evidence: bool | None = None
) -> None:
    """Fit the model's probabilities on held-out triples, which count as known from then on.

    :param validation: true triples that the model was not trained on. By default the pipeline's validation triples.
    :param known: further true triples, such as the test split. Answers exclude them, and the fit never sees them.
    :param negatives: triples that are known to be false. A probability is then the chance that a triple is true,
        among triples like the validation triples and these.
    :param evidence: whether the reranker also orders the answers; by default as before. If not, no rank changes.
    """
    state, graph = model.state, model.graph
    positives = state.validation if validation is None else graph.encode_triples(validation)
    positives = positives[~graph.index.contains(positives)].unique(dim=0)
    if not len(positives):
        raise ValueError("There are no triples to calibrate on: give true triples that the model was not trained on.")
    negatives = None if negatives is None else encode_negatives(graph.with_held_out(positives), negatives)
    evidence = state.evidence if evidence is None else evidence
    state = state.with_held_out(positives, graph.encode_triples(() if known is None else known))
    if not (state.reranker and evidence == state.evidence and torch.equal(positives, state.validation.unique(dim=0))):
        state = model.fit_state(replace(state, validation=positives, evidence=evidence))
    if (reranker := model.get_reranker(state)) is None:
        logger.warning("The model has no probabilities, which need %s held-out triples.", MIN_CALIBRATION_TRIPLES)
    elif negatives is None:
        state = state.with_fit(reranker.state)
    else:
        triples = torch.cat([positives, negatives])
        logits = reranker.compute_logits(model.create_base_scorer(), triples).cpu()
        is_true = torch.arange(len(triples)) < len(positives)
        state = state.with_fit(reranker.state, Calibrator.fit(logits, triples[:, 1], is_true, len(graph.relations)))
    model.state = state


def encode_negatives(graph: Graph, negatives: Any) -> Tensor:
    """Return ids of shape (n, 3), without the triples that have an unknown label or are in the graph."""
    ids = graph.encode_triples(negatives, allow_unknown=True)
    valid = ids[(ids >= 0).all(1) & ~graph.known_index.contains(ids)]
    if not len(valid):
        raise ValueError("Each of the negatives names an unknown label, or is a true triple of the graph.")
    if len(valid) < len(ids):
        logger.warning("Ignoring %s negatives that name an unknown label or are true triples.", len(ids) - len(valid))
    return valid


def reliability(model: GraphModel, triples: Any, bins: int = 10) -> pd.DataFrame:
    """Compute the calibration curve of the first answer, over all queries that the graph allows.

    Queries without an answer among ``triples`` count too, through a weighted sample.

    :param triples: true triples that the model was not trained on.
    :param bins: the number of probability ranges of equal width.
    :return: for each non-empty bin: its number of ``queries``, how many of them were ``asked``, their mean
        ``probability``, and the ``accuracy`` with which the first answer is one of ``triples``.
    """
    scorer, graph, parts = InferenceContext(model).create_probability_scorer("reliability"), model.graph, []
    positives = graph.build_index(graph.encode_triples(triples))
    scorer.graph = replace(graph, held_out=graph.held_out[~positives.contains(graph.held_out)])
    candidate_filter = CandidateFilter(scorer.graph.known_index.to(model.device))
    for entities, directions, weight in sample_queries(graph.index, positives):
        log_odds, answers = (x[:, 0] for x in select_top_k(scorer, entities, directions, 1, candidate_filter))
        is_correct = positives.contains(to_triples(entities, directions, answers))
        part = pd.DataFrame({"probability": log_odds.sigmoid(), "accuracy": is_correct, "queries": weight, "asked": 1})
        parts.append(part[log_odds.isfinite().numpy()])
    table, means = pd.concat(parts), ["probability", "accuracy"]
    bin_indices = (table.probability * bins).astype(int).clip(upper=bins - 1).to_numpy()
    table[means] = table[means].mul(table.queries, axis=0)
    summary = table.groupby(bin_indices).sum().reset_index(drop=True)
    summary[means] = summary[means].div(summary.queries, axis=0)
    return summary[["queries", "asked", *means]]


def expected_calibration_error(table: pd.DataFrame) -> float:
    """Compute the mean absolute difference of probability and accuracy, from the result of :func:`reliability`."""
    return float(np.average((table.probability - table.accuracy).abs(), weights=table.queries))
