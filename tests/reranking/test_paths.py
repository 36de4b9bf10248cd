"""Path enumeration, rule mining and graph features, compared with brute-force enumeration."""

from collections import Counter, defaultdict

import pytest
import torch
from oracles import assert_close, create_random_factory, create_random_model

from pykeen_itoe_unibi.graph import Graph, TripleIndex
from pykeen_itoe_unibi.reranking.adjacency import Adjacency
from pykeen_itoe_unibi.reranking.budget import QUICK
from pykeen_itoe_unibi.reranking.feature_set import FeatureSet
from pykeen_itoe_unibi.reranking.features import find_extractors
from pykeen_itoe_unibi.reranking.reranker import create_context
from pykeen_itoe_unibi.reranking.rules import Rules

UNLIMITED_BUDGET = QUICK._replace(pair_walks=(10**4,) * 3, rule_walks=(10**5,) * 4)


def enumerate_simple_paths(triples, source):
    """Return (directions, target) of each simple path of up to four edges, for ``triples`` of shape (n, 3)."""
    edges = defaultdict(list)
    for h, r, t in triples.tolist():
        edges[h].append((2 * r, t))
        edges[t].append((2 * r + 1, h))
    queue = [((), (source,))]
    for directions, nodes in queue:
        if len(directions) < 4:
            queue += [((*directions, d), (*nodes, t)) for d, t in edges[nodes[-1]] if t not in nodes]
    return [(directions, nodes[-1]) for directions, nodes in queue[1:]]


@pytest.mark.parametrize("seed", range(3))
def test_iter_paths_yields_all_simple_paths(seed):
    graph = Graph.from_factory(create_random_factory(14, 2, 24, seed=seed))
    adjacency, pairs = Adjacency(graph.index, UNLIMITED_BUDGET), torch.combinations(torch.arange(14))
    ((_, paths),) = adjacency.iter_paths(*pairs.T.contiguous())
    actual = Counter(
        (row, tuple(adjacency.decode_type(path_type)))
        for row, path_type in zip(paths.rows.tolist(), paths.types.tolist(), strict=True)
    )
    expected = Counter(
        (row, directions)
        for row, (h, t) in enumerate(pairs.tolist())
        for directions, target in enumerate_simple_paths(graph.triples, h)
        if target == t
    )
    assert actual == expected and len(actual) > 100


def test_rule_support_counts_distinct_pairs_whose_source_has_an_answer():
    graph = Graph.from_factory(create_random_factory(12, 2, 36))
    edges = {x for h, r, t in graph.triples.tolist() for x in ((h, 2 * r, t), (t, 2 * r + 1, h))}
    body_supports, supports = Counter(), Counter()
    for h in range(12):
        for body, t in set(enumerate_simple_paths(graph.triples, h)):
            for direction in {d for source, d, _ in edges if source == h and (d,) != body}:
                body_supports[(*body, direction)] += 1
                supports[(*body, direction)] += (h, direction, t) in edges
    expected = {rule: (body_supports[rule], support) for rule, support in supports.items() if support >= 2}
    adjacency = Adjacency(graph.index, UNLIMITED_BUDGET)
    rows = zip(*(column.tolist() for column in Rules.mine(adjacency)), strict=True)
    actual = {(*adjacency.decode_type(key // 5), key % 5): tuple(counts) for key, *counts in rows}
    assert actual == expected and len(actual) > 50


def test_features_of_training_triple_equal_leave_one_out_features():
    model = create_random_model("O2", create_random_factory(14, 2, 30))
    graph, vectors, scorer = model.graph, model.get_entity_vectors(), model.create_scorer()
    context = create_context(graph, vectors, UNLIMITED_BUDGET)
    states = {name: find_extractors()[name].fit(context) for name in ("counts", "paths")}
    features = FeatureSet(context, states)
    for triple in graph.triples.split(1):
        reduced_graph = graph.with_triples(removed=triple)
        leave_one_out = FeatureSet(create_context(reduced_graph, vectors, UNLIMITED_BUDGET), states)
        # The statistics of a relation include all its triples.
        leave_one_out.extractors["counts"].relation_features = features.extractors["counts"].relation_features
        assert_close(features.compute(scorer, triple), leave_one_out.compute(scorer, triple))


def test_walks_stay_within_budget_with_hubs_and_many_relations():
    leaves = torch.arange(2, 100_002)
    triples = torch.cat([torch.stack([leaves, leaves % 5000, torch.full_like(leaves, hub)], 1) for hub in (0, 1)])
    adjacency = Adjacency(TripleIndex.build([triples], 100_002, 5000))
    ((_, paths),) = adjacency.iter_paths(torch.tensor([0, 2]), torch.tensor([1, 3]))
    assert paths.rows.bincount()[0] == max(QUICK.pair_walks) >= paths.walks.rows.bincount().max() - 1
    assert adjacency.decode_type(int(paths.types[-1])) == [4, 7]
