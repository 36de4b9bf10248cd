"""The test metrics that ``train`` stores, beside those of a popularity baseline."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..graph import TripleIndex, compute_leakage, find_mirrors, to_bidirectional_queries
from ..inference.calibration import expected_calibration_error, reliability
from ..inference.metrics import rank_triples, summarise, summarise_by
from ..models import GraphModel
from ..scoring import MAX_BATCH_SCORES, CandidateFilter, Scorer, compute_ranks
from ..utils import distributed, expand_ranges

#: The standard normal quantile of a two-sided 95% interval.
_Z = 1.96


class PopularityScorer(Scorer):
    """Scores an entity by how often it answers the direction, regardless of the query's entity."""

    def __init__(self, index: TripleIndex) -> None:
        self.num_entities, self.device = index.num_entities, index.keys.device
        self.batch_size = max(MAX_BATCH_SCORES // 16 // self.num_entities, 1)
        answers, inverse_directions, counts = index.list_queries()
        directions, order = (inverse_directions ^ 1).sort()
        self.answers, self.counts = answers[order], counts[order].float()
        self.bounds = torch.searchsorted(directions, torch.arange(index.num_directions + 1))

    def score_all(self, entities: Tensor, directions: Tensor) -> Tensor:
        distinct, inverse = directions.unique(return_inverse=True)
        rows, positions = expand_ranges(self.bounds[distinct], self.bounds.diff()[distinct])
        scores = torch.zeros(len(distinct), self.num_entities)
        return scores.index_put_((rows, self.answers[positions]), self.counts[positions])[inverse]


def compute_test_metrics(model: GraphModel, test: Tensor) -> dict[str, Any]:
    """Evaluate on test triples of shape (n, 3), which the model's graph already holds out."""
    graph, ranks = model.graph, rank_triples(model, test)
    metrics = summarise(ranks) | {"evidence": model.is_reranking()}
    metrics |= {"embedding_mrr": metrics["mrr"], "popularity_mrr": None}
    if len(test) and distributed.is_main_process():
        model_ranks = ranks[["head_rank", "tail_rank"]].to_numpy()
        baseline_ranks = _compute_mean_ranks(PopularityScorer(graph.index), test, graph.known_index)
        if model.is_reranking():
            embedding_ranks = _compute_mean_ranks(model.create_base_scorer(), test, graph.known_index)
            metrics["embedding_mrr"] = float((1 / embedding_ranks).mean())
        means: dict[str, float] = {}
        for prefix, values in (("", model_ranks), ("popularity_", baseline_ranks)):
            means |= {f"{prefix}mrr": float((1 / values).mean()), f"{prefix}hits_at_10": float((values <= 10).mean())}
        metrics |= means | {"intervals": {name: compute_wilson_interval(x, len(test)) for name, x in means.items()}}
        gains = (1 / model_ranks - 1 / baseline_ranks).mean(1)
        metrics["beats_popularity"] = bool(len(gains) > 1 and gains.mean() > _Z * gains.std(ddof=1) / len(gains) ** 0.5)
        mirrors = find_mirrors([graph.triples, graph.held_out], len(graph.entities), len(graph.relations))
        metrics["test_share_given_away"] = compute_leakage(graph.triples, test, mirrors)
        if model.state.reranker is not None:
            table = reliability(model, test)
            metrics |= {"calibration_error": expected_calibration_error(table), "reliability": table.to_dict("records")}
    return metrics | {f"by_{by}": summarise_by(ranks, by).to_dict("records") for by in ("class", "relation")}


def _compute_mean_ranks(scorer: Scorer, test: Tensor, known: TripleIndex) -> np.ndarray:
    """Return filtered head and tail ranks, with ties at their mean: (n, 3) -> (n, 2)."""
    ranks = compute_ranks(scorer, to_bidirectional_queries(test), CandidateFilter(known.to(scorer.device)))
    return ranks[:2].cpu().double().mean(0).view(2, -1).T.numpy()


def compute_wilson_interval(mean: float, count: int) -> list[float]:
    """Return Wilson's 95% interval. It covers the mean of any values in [0, 1], since a proportion varies the most."""
    center, radius = mean + _Z**2 / (2 * count), _Z * (mean * (1 - mean) / count + _Z**2 / (4 * count**2)) ** 0.5
    return [float(np.clip((center + sign * radius) / (1 + _Z**2 / count), 0, 1)) for sign in (-1, 1)]


def describe_baseline_comparison(metrics: dict[str, Any]) -> str:
    """Compare the model with the popularity baseline, for readers who are not specialists."""
    text = f"The right answer is in the first ten for {metrics['hits_at_10']:.0%} of the test questions, against "
    text += f"{metrics['popularity_hits_at_10']:.0%} for always guessing the most frequent answers."
    warning = " The model is no better than that guess, as far as these test triples can tell."
    return text if metrics["beats_popularity"] else text + warning
