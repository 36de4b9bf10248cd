"""Compare incremental updates with retraining: ``python -m experiments.growth`` replaces that table in the docs."""

import logging
from copy import deepcopy
from typing import Any

import torch

import pykeen_itoe_unibi as api

from .evidence import FB15K237, WN18RR, copy_without_reranker, get_dataset, rank_test_triples, train_model
from .pages import Rows, describe_hardware, publish


def _format_mrr_cells(model: Any, graph: str, new_entities: torch.Tensor) -> dict[str, str]:
    """Format the MRR of the test triples with and without one of ``new_entities``, shape: (num_new_entities,)."""
    is_new = torch.isin(get_dataset(graph).testing.mapped_triples[:, ::2], new_entities).any(1).numpy()
    tables = {
        "Embeddings": rank_test_triples(copy_without_reranker(model), graph),
        "With evidence": rank_test_triples(model, graph),
    }
    return {
        name: " / ".join(f"{api.summarise(table[mask])['mrr']:.3f}" for mask in (is_new, ~is_new))
        for name, table in tables.items()
    }


def measure_updates(model: str, graph: str) -> Rows:
    triples, validation = (x.mapped_triples for x in (get_dataset(graph).training, get_dataset(graph).validation))
    entity_count, generator = get_dataset(graph).num_entities, torch.Generator().manual_seed(0)
    new_entities = torch.randperm(entity_count, generator=generator)[: entity_count // 20]
    retrained_model = train_model(model, graph, triples, validation)
    cells = {"Model, graph": f"{model}, {graph}", "Way": "training again"}
    yield cells | _format_mrr_cells(retrained_model, graph, new_entities)
    initial_model = train_model(
        model, graph, *(x[~torch.isin(x[:, ::2], new_entities).any(1)] for x in (triples, validation))
    )
    new_triples = triples[~initial_model.graph.index.contains(triples)]
    for method, batch_count in (("one update", 1), ("twenty updates", 20)):
        updated_model = deepcopy(initial_model)
        # The new entities are assigned to batches round-robin. A triple joins the later batch of its head and tail.
        entity_batches = torch.zeros(entity_count, dtype=torch.long)
        entity_batches[new_entities] = torch.arange(len(new_entities)) % batch_count
        triple_batches = entity_batches[new_triples[:, ::2]].amax(1)
        for batch_index in range(batch_count):
            api.update(updated_model, new_triples[triple_batches == batch_index])
        yield {"Way": method} | _format_mrr_cells(updated_model, graph, new_entities)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    rows = (row for model, graph in (("UniBi", FB15K237), ("ItoE", WN18RR)) for row in measure_updates(model, graph))
    publish("updates", rows, describe_hardware())
