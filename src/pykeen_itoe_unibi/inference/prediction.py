"""Top-k answers to queries, and scores of given triples. A row that cannot be answered is marked."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from pykeen.triples import CoreTriplesFactory
from torch import Tensor

from ..graph import ROLES, Graph, UnknownLabelError, Vocabulary, to_label_array
from ..scoring import TopK
from ..utils import require_count
from .context import InferenceContext

logger = logging.getLogger(__name__)

#: The answers in one DataFrame of a stream.
_CHUNK_ANSWERS = 2**20


class _EncodedRows:
    """Rows of labels as ids, and an error message for each row with an unknown or untrained label."""

    def __init__(self, graph: Graph, labels: np.ndarray, is_given: np.ndarray, lines: Sequence[int] | None) -> None:
        """:param labels: with the mask ``is_given``, shape (n, 3)."""
        self.labels, self.ids, self.errors = labels, torch.zeros(labels.shape, dtype=torch.long), dict[int, str]()
        for column, vocabulary in enumerate(graph.vocabularies):
            rows = np.flatnonzero(is_given[:, column])
            ids = self.ids[torch.from_numpy(rows), column] = torch.from_numpy(vocabulary.find_ids(labels[rows, column]))
            for index in ((ids < 0) | ~graph.trained_masks[column == 1][ids]).nonzero().flatten().tolist():
                row, label = int(rows[index]), str(labels[rows[index], column])
                if ids[index] < 0:  # suggestions are slow, so only the first error gets them
                    message = vocabulary.describe_unknown(label, suggest=not self.errors)
                else:
                    message = vocabulary.describe_untrained(label)
                self.errors.setdefault(row, message if lines is None else f"Line {lines[row]}: {message}")
        self.is_valid = torch.ones(len(labels), dtype=torch.bool)
        self.is_valid[list(self.errors)] = False
        if error := next(iter(self.errors.values()), None):
            if not self.is_valid.any():
                raise UnknownLabelError(error)
            logger.warning("%s of %s rows have no answer, and are marked. %s", len(self.errors), len(labels), error)

    def insert_errors(self, table: pd.DataFrame, chunk: slice) -> pd.DataFrame:
        """Merge the invalid rows of ``chunk`` into its results, whose index is the input row."""
        if not self.errors:
            return table.reset_index(drop=True)
        rows = (~self.is_valid[chunk]).nonzero().flatten().numpy() + chunk.start
        errors = pd.DataFrame(self.labels[rows], rows, list(ROLES), object).assign(problem=pd.Series(self.errors))
        if "query" in table:
            errors["query"] = rows + 1
        nullable = {name: dtype for name, dtype in (("rank", "Int64"), ("known", "boolean")) if name in table}
        return pd.concat([table.astype(nullable), errors]).sort_index(kind="stable").reset_index(drop=True)


def stream_answers(
    context: InferenceContext, queries: Any, k: int, include_known: bool, targets: Any, like: str | None, lines: Any
) -> Iterator[pd.DataFrame]:
    """Implements :meth:`Predictor.stream`."""
    require_count("k", k)
    queries = np.asarray(queries.reindex(columns=list(ROLES)) if isinstance(queries, pd.DataFrame) else queries, object)
    if queries.ndim != 2 or queries.shape[1] != 3 or ((is_missing := pd.isna(queries)).sum(1) != 1).any():
        raise ValueError("A query gives exactly two of head, relation and tail.")
    graph, missing = context.graph, torch.from_numpy(is_missing.argmax(1))
    encoded, k = _EncodedRows(graph, queries, ~is_missing, lines), min(k, max(map(len, graph.vocabularies)))
    # Indexed by whether the target is a relation.
    masks = {x: create_target_mask(graph.vocabularies[x], targets, like) for x in (missing == 1).unique().tolist()}
    for start in range(0, max(len(queries), 1), size := max(_CHUNK_ANSWERS // k, 1)):
        chunk = slice(start, start + size)
        input_rows = encoded.is_valid[chunk].nonzero().flatten() + start
        ids, columns = encoded.ids[input_rows], missing[input_rows]
        entities, directions = torch.where(columns == 0, ids[:, 2], ids[:, 0]), 2 * ids[:, 1] + (columns == 0)
        scores, answers = torch.full((len(ids), k), -torch.inf), ids.new_zeros(len(ids), k)
        for is_relation, mask in masks.items():
            if (selected := (columns == 1) == is_relation).any():
                if is_relation:
                    values, indices = _select_relations(context, ids[selected], k, mask, include_known)
                else:
                    batch = entities[selected], directions[selected]
                    values, indices = context.select_answers(context.scorer, *batch, k, mask, include_known)
                scores[selected, : values.shape[1]], answers[selected, : values.shape[1]] = values, indices
        rows, ranks = (scores > -torch.inf).nonzero().unbind(1)
        triples = ids[rows].scatter_(1, columns[rows, None], answers[rows, ranks, None])
        table = context.create_table(triples, scores[rows, ranks], include_known).set_axis(input_rows[rows].numpy())
        table.insert(0, "query", table.index + 1)
        table.insert(1, "rank", ranks.numpy() + 1)
        yield encoded.insert_errors(table, chunk)


def _select_relations(context: InferenceContext, ids: Tensor, k: int, allowed: Tensor, include_known: bool) -> TopK:
    """Return the top scores and relations, each of shape (n, at most k), for the entity pairs of ``ids`` (n, 3)."""
    relations, batches = (allowed & context.graph.trained_masks[1]).nonzero().flatten(), []
    for batch in ids.split(max(2**16 // max(len(relations), 1), 1)):
        triples = batch.repeat_interleave(len(relations), 0)
        triples[:, 1] = relations.repeat(len(batch))
        scores, probabilities, is_known = context.score_triples(triples)
        if context.is_reranking:  # by probability, and known triples by their logit
            scores = (probabilities.logit(1e-300).clamp_max(1e3) + is_known * scores).float()
        scores = scores.masked_fill(is_known & (not include_known), -torch.inf).view(len(batch), -1)
        batches.append(scores.topk(min(k, len(relations))))
    scores, indices = TopK.concatenate(batches)
    return TopK(scores, relations[indices])


def score_labelled_triples(context: InferenceContext, triples: Any, lines: Sequence[int] | None) -> pd.DataFrame:
    """Implements :meth:`Predictor.score_triples`."""
    graph, is_ids = context.graph, isinstance(triples, Tensor) or type(triples) is CoreTriplesFactory
    labels = graph.decode_triples(graph.encode_triples(triples)) if is_ids else to_label_array(triples)
    if not len(labels):
        raise ValueError("There are no triples to score.")
    encoded = _EncodedRows(graph, labels, np.ones(labels.shape, dtype=bool), lines)
    rows = encoded.is_valid.nonzero().flatten()
    table = context.create_table(encoded.ids[rows], mark_known=True).set_axis(rows.numpy())
    return encoded.insert_errors(table, slice(0, len(labels)))


def create_target_mask(vocabulary: Vocabulary, targets: Iterable[Any] | None, like: str | None) -> Tensor:
    """Mark the labels that are among ``targets`` (labels or, as in PyKEEN, ids) and match ``like``: shape (size,)."""
    mask = np.full(len(vocabulary), targets is None)
    if targets is not None:
        targets = targets.tolist() if isinstance(targets, Tensor) else targets
        targets = [targets] if isinstance(targets, str) else list(targets)
        ids = vocabulary.find_ids(targets)
        for index, target in enumerate(targets):
            if isinstance(target, Integral):
                ids[index] = int(target) if 0 <= int(target) < len(vocabulary) else -1
        unknown = np.flatnonzero(ids < 0)
        cause = f" {vocabulary.describe_unknown(targets[unknown[0]])}" if len(unknown) else ""
        if len(unknown) == len(ids):
            raise ValueError(f"No target is a known {vocabulary.kind}.{cause}")
        if len(unknown):
            logger.warning("%s of the targets are ignored.%s", len(unknown), cause)
        mask[ids[ids >= 0]] = True
    if like is not None:
        mask &= np.array([fnmatchcase(label, like) for label in vocabulary.labels])
        if not mask.any():
            raise ValueError(f"No {vocabulary.kind} matches {like!r}. In a pattern, * stands for any text.")
    return torch.from_numpy(mask)
