"""The search for the most probable unknown facts of a relation or of a whole graph."""

import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from ..graph import Graph, create_empty_triples, find_mirrors, to_triples
from ..utils import require_count
from .context import InferenceContext

logger = logging.getLogger(__name__)

#: An entity is in a direction's domain if it has a direction of whose entities this fraction have that one too.
_MIN_COOCCURRENCE = 0.03
#: Every query gets this many answers at first. Each further round multiplies the number by the second value.
_INITIAL_ANSWERS, _GROWTH_FACTOR = 8, 10
#: Both entities of a fact within this margin of the k-th best log-odds are searched further.
_LOG_ODDS_MARGIN = 1.0
_QUERY_BATCH_SIZE = 2**16
#: A search of more scores than this logs that it will be slow.
_SLOW_SEARCH_SCORES = 2**34


class DomainRangeFilter:
    """Infers each relation's domain and range from the co-occurrence of directions at entities."""

    def __init__(self, graph: Graph) -> None:
        entities, directions, _ = graph.index.list_queries()
        values, shape = np.ones(len(entities), np.float32), (len(graph.entities), graph.index.num_directions)
        self.incidence = sparse.csc_array((values, (entities.numpy(), directions.numpy())), shape)
        counts = (self.incidence.T @ self.incidence).tocoo()
        implies = counts.data >= _MIN_COOCCURRENCE * counts.diagonal()[counts.row]
        self.implications = sparse.csc_array((implies, (counts.row, counts.col)), counts.shape)
        self.implications.eliminate_zeros()

    def get_domain(self, direction: int) -> Tensor:
        """Return a mask of the entities that may be queried in a direction: shape (num_entities,)."""
        mask = np.zeros(self.incidence.shape[0], dtype=bool)
        mask[self.incidence[:, self.implications[:, [direction]].indices].indices] = True
        return torch.from_numpy(mask)


class _SearchSpace(NamedTuple):
    """The triples of one direction between two sets of entities, which are masks of shape (num_entities,)."""

    direction: int
    sources: Tensor
    targets: Tensor

    def invert(self) -> _SearchSpace:
        return _SearchSpace(self.direction ^ 1, self.targets, self.sources)


def _iter_spaces(domains: DomainRangeFilter, relations: Tensor, allowed: Tensor) -> Iterator[_SearchSpace]:
    """Partition the triples with an ``allowed`` entity. Each part is queried from its larger side."""
    for relation in relations.tolist():
        heads, tails = domains.get_domain(2 * relation), domains.get_domain(2 * relation + 1)
        for sources, targets in ((heads & allowed, tails), (heads & ~allowed, tails & allowed)):
            if sources.any() and targets.any():
                space = _SearchSpace(2 * relation, sources, targets)
                yield space if sources.sum() >= targets.sum() else space.invert()


class _TopFacts:
    """The k best facts so far, in which a fact and its mirrors count once."""

    def __init__(self, context: InferenceContext, k: int) -> None:
        self.context, self.k, graph = context, k, context.graph
        self.mirrors = find_mirrors([graph.triples, graph.held_out], len(graph.entities), len(graph.relations))
        self.triples, self.log_odds = create_empty_triples(), torch.empty(0)

    @property
    def threshold(self) -> float:
        return float(self.log_odds[-1]) if len(self.log_odds) == self.k else -math.inf

    def add_answers(self, space: _SearchSpace, entities: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Merge in the best answers for ``entities`` (n,), and return their log-odds and them: shapes (n, size)."""
        directions = torch.full_like(entities, space.direction)
        scorer = self.context.create_probability_scorer("discover", size)
        log_odds, answers = self.context.select_answers(scorer, entities, directions, size, space.targets)
        is_better = log_odds > self.threshold
        triples = torch.cat([self.triples, to_triples(entities[:, None], directions[:, None], answers)[is_better]])
        merged, order = torch.cat([self.log_odds, log_odds[is_better]]).sort(descending=True, stable=True)
        is_first = ~pd.Series(self.mirrors.compute_group_keys(triples[order]).numpy()).duplicated().to_numpy()
        indices = torch.from_numpy(np.flatnonzero(is_first)[: self.k])
        self.triples, self.log_odds = triples[order[indices]], merged[indices]
        return log_odds, answers

    def find_seeds(self, space: _SearchSpace, entities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the log-odds, source and target of the initial answers within the margin, each of shape (m,)."""
        log_odds, answers = self.add_answers(space, entities, _INITIAL_ANSWERS)
        rows, columns = (log_odds > self.threshold - _LOG_ODDS_MARGIN).nonzero().unbind(1)
        return log_odds[rows, columns], entities[rows], answers[rows, columns]

    def deepen_search(self, space: _SearchSpace, entities: Tensor) -> None:
        """Request more and more answers for ``entities`` (n,), while enough of them are among the best facts."""
        size = _INITIAL_ANSWERS
        while len(entities):
            size *= _GROWTH_FACTOR
            batches = entities.split(_QUERY_BATCH_SIZE // size + 1)
            counts = torch.cat([(self.add_answers(space, x, size)[0] >= self.threshold).sum(1) for x in batches])
            entities = entities[(counts * _GROWTH_FACTOR > size) & (size < space.targets.sum())]


def discover_facts(
    context: InferenceContext, relations: Tensor, k: int, allowed: Tensor, max_queries: int | None
) -> pd.DataFrame:
    """Search ``relations`` (n,) for facts with an entity in the mask ``allowed``, of shape (num_entities,)."""
    require_count("k", k)
    context.create_probability_scorer("discover")  # fails early without probabilities
    domains, top_facts, seeds = DomainRangeFilter(context.graph), _TopFacts(context, k), []
    # Each pass generates the spaces again, since those of many relations would not fit in memory.
    sizes = [(int(x.sources.sum()), int(x.targets.sum())) for x in _iter_spaces(domains, relations, allowed)]
    num_queries = sum(num_sources for num_sources, _ in sizes)
    fraction = min((max_queries or num_queries) / max(num_queries, 1), 1)
    if fraction * sum(map(math.prod, sizes)) > _SLOW_SEARCH_SCORES:
        count = f"{round(num_queries * fraction):,}"
        logger.info("Scoring %s queries. --relation, --targets or --most-queries would be faster.", count)
    for space in _iter_spaces(domains, relations, allowed):
        entities = space.sources.nonzero().flatten()
        order = torch.randperm(len(entities), generator=torch.Generator().manual_seed(space.direction))
        batches = entities[order[: math.ceil(len(order) * fraction)]].split(_QUERY_BATCH_SIZE)
        seeds.append(list(map(torch.cat, zip(*(top_facts.find_seeds(space, x) for x in batches), strict=True))))
    for space, (log_odds, *endpoints) in zip(_iter_spaces(domains, relations, allowed), seeds, strict=True):
        for oriented, entities in zip((space, space.invert()), endpoints, strict=True):
            top_facts.deepen_search(oriented, entities[log_odds > top_facts.threshold - _LOG_ODDS_MARGIN].unique())
    table = context.create_table(top_facts.triples)
    table = table.sort_values("probability", ascending=False, kind="stable", ignore_index=True)
    table.insert(0, "query", 1)
    table.insert(1, "rank", table.index + 1)
    table.attrs["share_searched"] = fraction
    return table
