"""Explanations of a triple's probability, by the features that the reranker read, and the list of mined rules."""

import logging
from functools import partial
from itertools import islice

import pandas as pd
import torch
from torch import Tensor

from ..graph import DisplayNames, create_empty_triples
from ..reranking.features import ExplanationRequest, Reason
from ..reranking.features.paths import PathFeatures
from ..utils import require_count
from .context import InferenceContext

logger = logging.getLogger(__name__)


def _find_path_features(context: InferenceContext) -> PathFeatures | None:
    extractors = context.reranker.features.extractors.values() if context.reranker else ()
    return next((x for x in extractors if isinstance(x, PathFeatures)), None)


def explain_triple(context: InferenceContext, triple: Tensor, k: int, names: DisplayNames) -> pd.DataFrame:
    """Return up to k reasons of each feature extractor for ``triple``, of shape (1, 3)."""
    require_count("k", k)
    reasons: list[Reason] = []
    if (reranker := context.reranker) is not None:
        batch = reranker.features.create_batch(context.base_scorer, triple.to(context.device))
        features = {name: extractor.compute(batch) for name, extractor in reranker.features.extractors.items()}

        def compute_logits(replaced: str, values: Tensor) -> Tensor:
            groups = [values if name == replaced else x.expand(-1, values.shape[1]) for name, x in features.items()]
            return reranker.apply_networks(torch.cat(groups), batch.triples[:, 1].expand(values.shape[1]))

        for name, extractor in reranker.features.extractors.items():
            request = ExplanationRequest(batch, features[name], partial(compute_logits, name), names)
            reasons += islice(extractor.explain(request), k)
    if all(reason.kind != "path" for reason in reasons):
        text = "The answer rests on the embeddings alone: this model reads no paths."
        if _find_path_features(context):
            text = "No path in the graph supports it: the answer rests on the embeddings alone."
        reasons.insert(0, Reason("embeddings", create_empty_triples(), text))
    rows = [x._asdict() | {"path": list(map(tuple, context.graph.decode_triples(x.path)))} for x in reasons]
    table = pd.DataFrame(rows).astype({"held": "Int64", "tried": "Int64", "weight": float})
    return table.assign(probability=context.score_triples(triple)[1].item())


def list_rules(context: InferenceContext, relation: int | None, names: DisplayNames) -> pd.DataFrame:
    """Implements :meth:`Predictor.rules`."""
    columns = ["relation", "rule", "length", "held", "tried", "confidence"]
    if paths := _find_path_features(context):
        return paths.list_rules(relation, names)[columns]
    logger.warning("This model has no rules: it was trained without evidence, or on too small a graph.")
    return pd.DataFrame(columns=columns)
