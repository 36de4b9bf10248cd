"""Filtered rank-based metrics of labelled triples: overall, by relation, and by cardinality class."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from pykeen.typing import LABEL_HEAD, LABEL_TAIL, RANK_REALISTIC

from ..graph import Graph, relation_shapes
from ..integration.evaluator import FastRankBasedEvaluator
from ..utils import require_choice


def rank_triples(
    model: Any, triples: Any, graph: Any = None, known: Any = (), include_trained: bool = True
) -> pd.DataFrame:
    """Compute the filtered rank of each triple's head and tail, with ties at their mean rank.

    :param graph: the training triples factory, which PyKEEN's models need.
    :param known: further true triples to filter, as tensors of ids of shape (n, 3).
    :param include_trained: whether training triples are ranked.
    :return: a row for each triple: its ``relation``, ``class``, ``head_rank`` and ``tail_rank``, which are missing if
        it is not ranked, and the flags ``unknown_label``, ``trained_on`` and ``untrained_label``.
    """
    graph = Graph.from_factory(model.graph if graph is None else graph)
    ids, held_out = graph.encode_triples(triples, allow_unknown=True), getattr(model, "graph", graph).held_out
    has_ids, known = (ids >= 0).all(1), [known] if isinstance(known, torch.Tensor) else list(known)
    is_training, is_untrained = has_ids & graph.index.contains(ids), has_ids & ~graph.is_trained(ids)
    is_ranked, ranks = has_ids & (~is_training | include_trained), np.full((2, len(ids)), np.nan)
    if num_ranked := int(is_ranked.sum()):
        filters = [graph.triples, held_out, *known]
        evaluator = FastRankBasedEvaluator(filters, metrics="mrr", add_defaults=False, clear_on_finalize=False)
        evaluator.evaluate(model, ids[is_ranked], use_tqdm=num_ranked * model.num_entities > 10**9)
        ranks[:, is_ranked.numpy()] = [evaluator.ranks[side, RANK_REALISTIC][0] for side in (LABEL_HEAD, LABEL_TAIL)]
    table = relation_shapes(graph)[["relation", "class"]].reindex(ids[:, 1].masked_fill(~is_ranked, -1).numpy())
    table = table.reset_index(drop=True).assign(head_rank=ranks[0], tail_rank=ranks[1], unknown_label=~has_ids.numpy())
    table = table.assign(trained_on=is_training.numpy(), untrained_label=is_untrained.numpy())
    counts = {"training": len(graph.triples), "held_out": len(held_out), "known": sum(map(len, known))}
    table.attrs["filtered"] = counts | {"evaluated": num_ranked}
    return table


def summarise(ranks: pd.DataFrame) -> dict[str, Any]:
    """Compute MRR and Hits@k over both sides, from the result of :func:`rank_triples`. They are None without ranks."""
    values = ranks[["head_rank", "tail_rank"]].dropna().to_numpy()
    metrics = {"mrr": 1 / values} | {f"hits_at_{k}": values <= k for k in (1, 3, 10)}
    return {name: float(x.mean()) if len(x) else None for name, x in metrics.items()} | {
        "triples_ranked": len(values),
        "triples_with_unknown_labels": int(ranks.unknown_label.sum()),
        "triples_trained_on": int(ranks.trained_on.sum()),
        "triples_with_untrained_labels": int(ranks.untrained_label.sum()),
        **{f"filtered_{name}": count for name, count in ranks.attrs.get("filtered", {}).items()},
    }


def summarise_by(ranks: pd.DataFrame, by: str) -> pd.DataFrame:
    """As :func:`summarise`, with a row for each ``"relation"`` or ``"class"``, and the MRR of each side."""
    require_choice("grouping", by, ("relation", "class"))
    columns = [by, "mrr", "hits_at_1", "hits_at_3", "hits_at_10", "triples_ranked", "head_mrr", "tail_mrr"]
    rows = [
        {by: name, **summarise(part), "head_mrr": (1 / part.head_rank).mean(), "tail_mrr": (1 / part.tail_rank).mean()}
        for name, part in ranks.groupby(by)
    ]
    return pd.DataFrame(rows, columns=columns)


def evaluate(model: Any, triples: Any, include_trained: bool = False, **options: Any) -> dict[str, Any]:
    """Compute filtered MRR and Hits@k, and count the triples that were skipped or filtered.

    :param include_trained: whether training triples are ranked.
    :param options: those of :func:`rank_triples`.
    """
    return summarise(rank_triples(model, triples, include_trained=include_trained, **options))


def relation_metrics(
    model: Any, triples: Any, by: str = "relation", include_trained: bool = False, **options: Any
) -> pd.DataFrame:
    """As :func:`evaluate`, for each relation, or with ``by="class"`` for 1-1, 1-N, N-1 and N-N."""
    return summarise_by(rank_triples(model, triples, include_trained=include_trained, **options), by)
