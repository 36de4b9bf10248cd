"""The immutable graph, its modified copies, and its statistics."""

import dataclasses

import pytest
import torch
from oracles import create_random_factory, create_random_model

from pykeen_itoe_unibi import Graph, OneVsAllTrainingLoop, relation_shapes
from pykeen_itoe_unibi.training.batches import BatchLoader


def test_graph_is_immutable_and_held_out_triples_are_not_indexed():
    graph = Graph.from_factory(create_random_factory())
    assert graph.with_held_out(create_random_factory(seed=1).mapped_triples).index.keys.equal(graph.index.keys)
    with pytest.raises(dataclasses.FrozenInstanceError):
        graph.triples = None


@pytest.mark.parametrize("use_model_factory", [False, True])
def test_model_and_training_loop_share_graph_and_index(use_model_factory, monkeypatch):
    loaders = []

    def record_loader(*args, **kwargs):
        loaders.append(BatchLoader(*args, **kwargs))
        return loaders[-1]

    monkeypatch.setattr("pykeen_itoe_unibi.integration.loop.BatchLoader", record_loader)
    factory = create_random_factory()
    model = create_random_model("O2", factory)
    factory = model.triples_factory if use_model_factory else factory
    loop = OneVsAllTrainingLoop(model=model, triples_factory=factory)
    loop.train(factory, num_epochs=1, batch_size=100, use_tqdm=False)
    (loader,) = loaders
    assert loader.graph is model.graph and loader.index.keys is model.graph.index.keys


def test_with_triples_preserves_ids_and_matches_set_operations():
    old = Graph.from_factory(create_random_factory()).with_held_out(torch.tensor([[0, 0, 0], [1, 1, 1]]))
    old_triples = set(map(tuple, old.decode_triples(old.triples)))
    added = [("e0", "r0", "e0"), ("007", "new", " e1"), ("007", "new", "e1"), min(old_triples)]
    removed = max(old_triples)
    new = old.with_triples(added, [removed])
    assert set(map(tuple, new.decode_triples(new.triples))) == old_triples - {removed} | {added[0], added[2]}
    assert len(new.triples) == len(new.triples.unique(dim=0)) and new.held_out.tolist() == [[1, 1, 1]]
    assert list(new.entities.labels) == [*old.entities.labels, "007"] and len(old.relations) == 3


def test_relation_cardinality_classes():
    triples = torch.tensor([[0, 0, 1], [0, 1, 1], [0, 1, 2], [1, 2, 0], [2, 2, 0]])
    table = relation_shapes(create_random_factory().clone_and_exchange_triples(triples))
    assert table["class"].tolist() == ["1-1", "1-N", "N-1"] and table.complexity.tolist() == [2, 3, 3]
