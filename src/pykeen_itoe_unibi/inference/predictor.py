"""Queries to a model by label: :class:`Predictor`, and its methods as functions for a single call."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from ..data.lists import read_names
from ..graph import ROLES, DisplayNames
from ..models import GraphModel
from .calibration import reliability
from .context import InferenceContext
from .discovery import discover_facts
from .explanation import explain_triple, list_rules
from .metrics import evaluate, rank_triples, relation_metrics
from .multi_hop import answer_multi_hop_query
from .prediction import create_target_mask, score_labelled_triples, stream_answers

type NamesLike = Mapping[str, str] | str | Path | None
type Targets = Iterable[str | int] | None


class Predictor:
    """Keeps a model's encoded entities between calls. It follows further training, ``calibrate`` and ``update``.

    :param names: display names by label, or a file of labels and names. Each column of labels gets a ``_name`` column.
    """

    def __init__(self, model: GraphModel, names: NamesLike = None) -> None:
        names = read_names(names) if isinstance(names, str | Path) else {} if names is None else names
        self.model, self.names, self._context = model, DisplayNames(names), InferenceContext(model)

    def _get_context(self) -> InferenceContext:
        if not self._context.is_current(self.model):
            self._context = InferenceContext(self.model)
        return self._context

    def _add_names(self, table: pd.DataFrame) -> pd.DataFrame:
        for column in table.columns.intersection([*ROLES, "path", "chain"]) if self.names else ():
            if column in ROLES:
                names = table[column].map({x: self.names.get_name(x) for x in table[column].dropna().unique()})
            else:
                names = table[column].map(self.names.format_triples)
            table.insert(list(table).index(column) + 1, f"{column}_name", names.astype(object))
        return table

    def predict(
        self,
        head: str | None = None,
        relation: str | Sequence[str] | None = None,
        tail: str | None = None,
        *,
        queries: Any = None,
        k: int = 10,
        include_known: bool = False,
        targets: Targets = None,
        like: str | None = None,
    ) -> pd.DataFrame:
        """Find the k best answers for the one of ``head``, ``relation`` and ``tail`` that is not given.

        :param relation: a list is a multi-hop query, in which ``^relation`` is the inverse.
        :param queries: in place of those three, rows of (head, relation, tail) with None for the missing part.
        :param include_known: whether known triples are answers too, marked in a ``known`` column.
        :param targets: the only candidates, by label or id.
        :param like: a shell pattern that candidates must match, such as ``Compound::*``.
        :return: the columns ``query``, ``rank``, ``head``, ``relation``, ``tail``, ``score`` and ``probability``.
        """
        if queries is not None and (head, relation, tail) != (None, None, None):
            raise ValueError("Give either queries, or two of head, relation and tail.")
        hops: list[Any] = list(relation) if isinstance(relation, list | tuple) else [relation]
        if len(hops) != 1 or self.model.graph.is_inverse_label(hops[0]):
            allowed, query = create_target_mask(self.model.graph.entities, targets, like), (head, hops, tail)
            return self._add_names(answer_multi_hop_query(self._get_context(), query, k, include_known, allowed))
        queries = [(head, hops[0], tail)] if queries is None else queries
        return pd.concat(self.stream(queries, k, include_known, targets, like), ignore_index=True)

    def stream(
        self,
        queries: Any,
        k: int = 10,
        include_known: bool = False,
        targets: Targets = None,
        like: str | None = None,
        lines: Sequence[int] | None = None,
    ) -> Iterator[pd.DataFrame]:
        """As :meth:`predict` with ``queries``, in order and in chunks of bounded memory.

        :param lines: each query's line in its file, for the ``problem`` column.
        """
        tables = stream_answers(self._get_context(), queries, k, include_known, targets, like, lines)
        return map(self._add_names, tables)

    def score_triples(self, triples: Any, lines: Sequence[int] | None = None) -> pd.DataFrame:
        """Compute the ``score`` and ``probability`` of labelled triples, in the given order and with repeats.

        :param lines: each triple's line in its file, for the ``problem`` column.
        """
        return self._add_names(score_labelled_triples(self._get_context(), triples, lines))

    def discover(
        self,
        relation: str | None = None,
        k: int = 200,
        *,
        targets: Targets = None,
        like: str | None = None,
        reasons: bool = False,
        most_queries: int | None = None,
    ) -> pd.DataFrame:
        """Find the k most probable unknown facts of a relation or of the whole graph. Mirrored facts count once.

        :param targets: with ``like``, the entities of which a fact must have one, as its head or its tail.
        :param reasons: whether to add the ``path`` and the ``rule`` of each fact's strongest reason.
        :param most_queries: the size of a random sample of the queries to search.
        :return: the columns of :meth:`predict`. ``attrs["share_searched"]`` is the sampled fraction of the queries.
        """
        graph = self.model.graph
        ids = torch.arange(len(graph.relations)) if relation is None else graph.encode_trained("relation", [relation])
        allowed = create_target_mask(graph.entities, targets, like)
        table = discover_facts(self._get_context(), ids, k, allowed, most_queries)
        if reasons:
            strongest = [self.explain(h, r, t, k=1).iloc[0] for h, r, t in table[list(ROLES)].to_numpy()]
            table = table.assign(path=[row.path for row in strongest], rule=[row.rule for row in strongest])
        return self._add_names(table)

    def explain(self, head: str, relation: str, tail: str, k: int = 5) -> pd.DataFrame:
        """Explain a triple's probability by its k strongest paths and their rules, then its k most similar facts.

        :return: the columns ``kind``, ``path``, ``rule``, ``held``, ``tried``, ``weight`` and ``probability``.
        """
        graph = self.model.graph
        (h, t), (r,) = graph.encode_trained("entity", [head, tail]), graph.encode_trained("relation", [relation])
        return self._add_names(explain_triple(self._get_context(), torch.stack([h, r, t])[None], k, self.names))

    def rules(self, relation: str | None = None) -> pd.DataFrame:
        """List the mined rules that conclude ``relation``, or all, the most confident first.

        :return: the columns ``relation``, ``rule``, ``length``, ``held``, ``tried`` and ``confidence``.
        """
        relation_id = None if relation is None else int(self.model.graph.relations.encode([relation]))
        return self._add_names(list_rules(self._get_context(), relation_id, self.names))

    def evaluate(self, triples: Any, **options: Any) -> dict[str, Any]:
        """Call :func:`~pykeen_itoe_unibi.evaluate` on the model."""
        return evaluate(self.model, triples, **options)

    def rank_triples(self, triples: Any, **options: Any) -> pd.DataFrame:
        """Call :func:`~pykeen_itoe_unibi.rank_triples` on the model."""
        return rank_triples(self.model, triples, **options)

    def relation_metrics(self, triples: Any, by: str = "relation", **options: Any) -> pd.DataFrame:
        """Call :func:`~pykeen_itoe_unibi.relation_metrics` on the model."""
        return relation_metrics(self.model, triples, by, **options)

    def reliability(self, triples: Any, bins: int = 10) -> pd.DataFrame:
        """Call :func:`~pykeen_itoe_unibi.reliability` on the model."""
        return reliability(self.model, triples, bins)


def predict(
    model: GraphModel,
    head: str | None = None,
    relation: str | Sequence[str] | None = None,
    tail: str | None = None,
    *,
    names: NamesLike = None,
    **options: Any,
) -> pd.DataFrame:
    """Find the best answers for the one of ``head``, ``relation`` and ``tail`` that is not given.

    :param options: ``queries``, ``k``, ``include_known``, ``targets`` and ``like``: see :meth:`Predictor.predict`.
    """
    return Predictor(model, names).predict(head, relation, tail, **options)


def score_triples(model: GraphModel, triples: Any, names: NamesLike = None) -> pd.DataFrame:
    """Compute the score and the probability of labelled triples: see :meth:`Predictor.score_triples`."""
    return Predictor(model, names).score_triples(triples)


def discover(
    model: GraphModel, relation: str | None = None, k: int = 200, *, names: NamesLike = None, **options: Any
) -> pd.DataFrame:
    """Find the k most probable unknown facts of a relation or of the whole graph: see :meth:`Predictor.discover`."""
    return Predictor(model, names).discover(relation, k, **options)


def explain(
    model: GraphModel, head: str, relation: str, tail: str, k: int = 5, names: NamesLike = None
) -> pd.DataFrame:
    """Explain a triple's probability by paths and similar facts: see :meth:`Predictor.explain`."""
    return Predictor(model, names).explain(head, relation, tail, k)


def rules(model: GraphModel, relation: str | None = None, names: NamesLike = None) -> pd.DataFrame:
    """List the mined rules, the most confident first: see :meth:`Predictor.rules`."""
    return Predictor(model, names).rules(relation)
