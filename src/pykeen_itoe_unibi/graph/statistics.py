"""Summary statistics of a graph and of its relations."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import entr

from .graph import Graph

#: A side of a relation has the cardinality "N" from this mean number of answers per query.
_MIN_MANY_ANSWERS = 1.5


class GraphStatistics(NamedTuple):
    """The statistics from which presets choose hyperparameters."""

    num_entities: int
    num_relations: int
    num_triples: int
    #: The perplexity of the degree distribution over the number of entities. It is small for a graph with hubs.
    evenness: float = 1.0

    @classmethod
    def from_graph(cls, graph: Any) -> Self:
        """:param graph: a graph or a triples factory."""
        graph = Graph.from_factory(graph)
        num_entities, endpoints = len(graph.entities), graph.triples.numpy()[:, ::2].T
        degrees = sum(np.bincount(column, minlength=num_entities) for column in endpoints)
        evenness = math.exp(entr(degrees / max(endpoints.size, 1)).sum()) / num_entities
        return cls(num_entities, len(graph.relations), len(graph.triples), round(evenness, 3))


def relation_shapes(graph: Any) -> pd.DataFrame:
    """Describe the cardinality of each relation.

    :param graph: a triples factory or a :class:`Graph`.
    :return: a row for each relation, with its ``training_triples``, ``heads_per_tail``, ``tails_per_head``, their sum
        ``complexity``, and its ``class``: 1-1, 1-N, N-1 or N-N.
    """
    graph = Graph.from_factory(graph)
    _, directions, counts = graph.index.list_queries()
    size = graph.index.num_directions
    triples, queries = (np.bincount(directions.numpy(), weights, size).reshape(-1, 2) for weights in (counts, None))
    tails_per_head, heads_per_tail = (triples / queries.clip(min=1)).T
    sides = (np.where(ratio >= _MIN_MANY_ANSWERS, "N", "1") for ratio in (heads_per_tail, tails_per_head))
    table = pd.DataFrame({"relation": graph.relations.labels, "training_triples": triples[:, 0].astype(int)})
    table = table.assign(heads_per_tail=heads_per_tail, tails_per_head=tails_per_head)
    table["complexity"] = heads_per_tail + tails_per_head
    table["class"] = [f"{left}-{right}" for left, right in zip(*sides, strict=True)]
    return table
