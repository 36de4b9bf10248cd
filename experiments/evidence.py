"""Measure reranking, calibration, discovery and multi-hop queries: ``python -m experiments.evidence [SECTION ...]``.

Each model is trained with its recipe and seed 0, and the results replace the tables in the docs. For the section
``negatives``, CODEX_DIRECTORY must name a directory with CoDEx-S's valid_negatives.txt and test_negatives.txt.
"""

import logging
import os
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pykeen.pipeline import pipeline

import pykeen_itoe_unibi as api
from pykeen_itoe_unibi.data.graphs import load_dataset
from pykeen_itoe_unibi.data.labelled import clone_factory
from pykeen_itoe_unibi.graph.index import to_bidirectional_queries
from pykeen_itoe_unibi.inference.context import InferenceContext
from pykeen_itoe_unibi.inference.multi_hop import search_chains
from pykeen_itoe_unibi.reranking.features import find_extractors

from .pages import Rows, describe_hardware, publish, select_sections

WN18RR, FB15K237, CODEX = "WN18RRFull", "FB15k237Full", "CoDExSmall"
get_dataset = cache(load_dataset)


def train_model(model: str, graph: str, training: torch.Tensor, validation: torch.Tensor) -> Any:
    """Train a model with a reranker on ``training`` and ``validation``, each of shape (num_triples, 3)."""
    splits = {"training": training, "validation": validation, "testing": training[:1]}
    factories = {name: clone_factory(get_dataset(graph).training, x) for name, x in splits.items()}
    overrides = {"model_kwargs": {"embedding_dim": 32}} if model == "ItoE" else {}
    return pipeline(**api.recipe(model, **factories, evidence=True, **overrides), random_seed=0, use_tqdm=False).model


@cache
def get_trained_model(graph: str, model: str = "UniBi") -> Any:
    return train_model(
        model, graph, get_dataset(graph).training.mapped_triples, get_dataset(graph).validation.mapped_triples
    )


def copy_without_reranker(model: Any) -> Any:
    model_copy = deepcopy(model)
    model_copy.state = replace(model.state, evidence=False).with_fit(None)
    return model_copy


def rank_test_triples(model: Any, graph: str) -> Any:
    known = [split.mapped_triples for split in get_dataset(graph).factory_dict.values()]
    return api.rank_triples(model, get_dataset(graph).testing.mapped_triples, known=known)


def _format_test_mrr(model: Any, graph: str) -> str:
    return f"{api.summarise(rank_test_triples(model, graph))['mrr']:.3f}"


def measure_feature_ablation() -> Rows:
    feature_names = list(find_extractors())
    for graph in (WN18RR, FB15K237, CODEX):
        model = deepcopy(get_trained_model(graph))
        row = {"Graph": graph, "Embeddings": _format_test_mrr(copy_without_reranker(model), graph)}
        for count in range(1, len(feature_names)):
            model.state = model.fit_state(model.state, feature_names[:count])
            row[f"+ {feature_names[count - 1]}"] = _format_test_mrr(model, graph)
        yield row | {f"+ {feature_names[-1]}": _format_test_mrr(get_trained_model(graph), graph)}


def measure_split_sensitivity() -> Rows:
    triples = get_dataset(FB15K237).training.mapped_triples
    order = torch.randperm(len(triples), generator=torch.Generator().manual_seed(0))
    count = get_dataset(FB15K237).validation.num_triples
    resplit_model = train_model("UniBi", FB15K237, triples[order[count:]], triples[order[:count]])
    api.update(resplit_model, triples[order[:count]])
    for description, model in (
        ("its validation split", get_trained_model(FB15K237)),
        ("as many random training triples, which it then learns", resplit_model),
    ):
        yield {
            "Evidence fitted on": description,
            "Embeddings": _format_test_mrr(copy_without_reranker(model), FB15K237),
            "With evidence": _format_test_mrr(model, FB15K237),
        }


def measure_calibration() -> Rows:
    tables = {
        graph: api.reliability(get_trained_model(graph), get_dataset(graph).testing, bins=5)
        for graph in (WN18RR, FB15K237, CODEX)
    }
    for graph, table in tables.items():
        cells = {}
        for row in table.itertuples():
            lower_edge = int(row.probability * 5) / 5
            cells[f"{lower_edge:.1f} to {lower_edge + 0.2:.1f}"] = (
                f"{row.probability:.3f} / {row.accuracy:.3f} ({row.queries:,.0f})"
            )
        yield {"Graph": graph} | cells


def measure_triple_classification() -> Rows:
    model, splits = deepcopy(get_trained_model(CODEX)), get_dataset(CODEX)
    directory = os.environ["CODEX_DIRECTORY"]
    valid, test = (api.read_triples(Path(directory, f"{x}_negatives.txt")) for x in ("valid", "test"))
    for name, false_triples in (("without", None), ("with the validation negatives", valid)):
        api.calibrate(model, negatives=false_triples)
        is_true_positive, is_false_positive = (
            api.score_triples(model, x).probability > 0.5 for x in (splits.testing, test)
        )
        accuracy = np.mean([*is_true_positive, *~is_false_positive])
        yield {"Probabilities": name, "Test triples classified rightly at .5": f"{accuracy:.3f}"}


def measure_discovery(graphs: tuple[str, ...] = (CODEX, WN18RR, FB15K237)) -> Rows:
    for graph in graphs:
        model = get_trained_model(graph)
        discoveries = api.discover(model)
        test_index = model.graph.build_index(get_dataset(graph).testing.mapped_triples)
        precision = test_index.contains(model.graph.encode_triples(discoveries)).double().mean()
        cells = {
            "Share of test triples": f"{precision:.3f}",
            "Mean probability": f"{discoveries.probability.mean():.3f}",
        }
        yield {"Graph": graph, **cells}


def _traverse_index(index: Any, entities: torch.Tensor, directions: torch.Tensor) -> torch.Tensor:
    """Follow ``directions``, shape: (num_hops,), from ``entities``, shape: (num_sources,), along an index's triples.

    :return: the distinct entities reached, shape: (num_answers,).
    """
    for direction in directions:
        entities = index.find_answers(entities, direction.expand(len(entities)))[1].unique()
    return entities


def _sample_two_hop_queries(model: Any, count: int) -> Iterator[tuple[torch.Tensor, ...]]:
    """Sample ``count`` two-hop queries, each from a test triple and an adjacent true triple.

    :return: for each query, its anchor entity, shape: (1,); its directions, shape: (2,); all its answers, shape:
        (num_answers,); and the hard answers, which known triples do not reach, shape: (num_hard_answers,).
    """
    graph, test, generator = model.graph, get_dataset(FB15K237).testing.mapped_triples, np.random.default_rng(0)
    full_index = graph.build_index(graph.triples, graph.held_out, test)
    sources, test_directions, targets = to_bidirectional_queries(test[graph.is_trained(test)])
    query_entities, query_directions, _ = full_index.list_queries()
    while count:
        row, is_test_hop_first = generator.integers(len(sources)), generator.integers(2)
        intermediate = (targets if is_test_hop_first else sources)[row, None]
        adjacent_direction = torch.tensor([generator.choice(query_directions[query_entities == intermediate].numpy())])
        if is_test_hop_first:
            anchor, directions = sources[row, None], torch.cat([test_directions[row, None], adjacent_direction])
        else:
            neighbours = _traverse_index(full_index, intermediate, adjacent_direction)
            anchor = torch.tensor([generator.choice(neighbours.numpy())])
            directions = torch.cat([adjacent_direction ^ 1, test_directions[row, None]])
        answers = _traverse_index(full_index, anchor, directions)
        hard_answers = answers[~torch.isin(answers, _traverse_index(graph.known_index, anchor, directions))]
        if 0 < len(hard_answers) <= 100 and directions[0] != directions[1] ^ 1 and graph.trained_masks[0][anchor]:
            count -= 1
            yield anchor, directions, answers, hard_answers


def measure_multi_hop_queries(count: int = 500) -> Rows:
    model = get_trained_model(FB15K237)
    context, candidate_mask = InferenceContext(model), torch.ones(model.num_entities, dtype=torch.bool)
    query_metrics = []
    for anchor, directions, answers, hard_answers in _sample_two_hop_queries(model, count):
        # One row per method. Row 0 stays constant: graph traversal reaches no hard answer, so all candidates tie.
        scores = torch.full((3, model.num_entities), -torch.inf, dtype=torch.double)
        intermediate = search_chains(context, anchor, directions[:1], 1, candidate_mask)[0][:1, -1]
        for row, query in ((1, (intermediate, directions[1:])), (2, (anchor, directions))):
            paths, log_probabilities, _ = search_chains(context, *query, 10, candidate_mask)
            scores[row, paths[:, -1]] = log_probabilities
        true_scores = scores[:, hard_answers, None]
        negative_scores = scores[:, None, ~torch.isin(torch.arange(model.num_entities), answers)]
        ranks = 1 + (negative_scores > true_scores).sum(2) + (negative_scores == true_scores).sum(2) / 2
        query_metrics.append(torch.stack([(1 / ranks).mean(1), (ranks <= 10).float().mean(1)], dim=1))
    methods = ("following known triples", "a greedy chain, through the first step's best answer", "`predict`")
    for method, (mrr, hits) in zip(methods, torch.stack(query_metrics).mean(0).tolist(), strict=True):
        yield {"Way": method, "MRR": f"{mrr:.3f}", "Hits@10": f"{hits:.3f}"}


#: The function that measures each table, by marker name.
SECTIONS = {
    "ablation": measure_feature_ablation,
    "caveat": measure_split_sensitivity,
    "reliability": measure_calibration,
    "negatives": measure_triple_classification,
    "discovery": measure_discovery,
    "chains": measure_multi_hop_queries,
}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for name, measure in select_sections(SECTIONS).items():
        publish(name, measure(), describe_hardware())
