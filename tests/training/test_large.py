"""Smoothing, hard negatives, and the recipe for large graphs."""

import pytest
import torch
from oracles import assert_close, create_random_factory
from pykeen.pipeline import pipeline
from pykeen.triples import CoreTriplesFactory

from pykeen_itoe_unibi import OneVsAllTrainingLoop, UniBi, clustered_graph, recipe
from pykeen_itoe_unibi.data.synthetic import skewed_graph
from pykeen_itoe_unibi.graph import GraphStatistics
from pykeen_itoe_unibi.graph.graph import Graph
from pykeen_itoe_unibi.recipes import create_settings, get_model_class, merge_settings, require_memory
from pykeen_itoe_unibi.training.smoothing import Smoother

LARGE = GraphStatistics(200_000, 20, 1_800_000)


def train_with_large_recipe(model, **loop_kwargs):
    """Train on a small graph with the settings for a large one, and a sample of few entities."""
    overrides = {"training_loop_kwargs": {"num_candidates": 128} | loop_kwargs}
    overrides["training_kwargs"] = {"num_epochs": 3, "batch_size": 500}
    dataset = recipe(model, clustered_graph(1920, 19_200))["dataset"]
    return pipeline(
        dataset=dataset, **create_settings(model, LARGE, **overrides), random_seed=0, use_tqdm=False, device="cpu"
    )


@pytest.mark.parametrize("triples", [1, 12, 60])
def test_co_answer_average_matches_the_dense_weights(triples):
    factory, answers = create_random_factory(13, 3, triples), {}
    for h, r, t in factory.mapped_triples.tolist():
        answers.setdefault((h, r, "tail"), set()).add(t)
        answers.setdefault((t, r, "head"), set()).add(h)
    weights = torch.zeros(13, 13)
    for co_answers in answers.values():
        for entity in co_answers:
            for other in co_answers - {entity}:
                weights[entity, other] += (len(co_answers) - 1) ** -1.25
    weights += (weights.sum(1) == 0).diag()
    assert_close(
        Smoother(Graph.from_factory(factory).index).average_co_answers(torch.eye(13)),
        weights / weights.sum(1, keepdim=True),
    )


@pytest.mark.parametrize("model, min_mrr", [("UniBi", 0.07), ("ItoE", 0.035)])
def test_smoothing_learns_more_than_the_clusters(model, min_mrr):
    """A model that knows only each entity's cluster has an MRR of .02."""
    assert train_with_large_recipe(model).get_metric("mrr") > min_mrr


def test_hard_negatives_improve_a_tiny_sample():
    with_hard_negatives, baseline = (
        train_with_large_recipe("UniBi", num_candidates=2, near_candidates=x).get_metric("mrr") for x in (4, None)
    )
    assert with_hard_negatives > baseline + 0.02


def test_harmful_smoothing_is_rolled_back(monkeypatch):
    monkeypatch.setattr(Smoother, "smooth_embeddings_", lambda _, table: table.copy_(table.flip(0)))
    rolled_back, baseline = (
        train_with_large_recipe("UniBi", smoothing=x, max_steps=10).model.state_dict() for x in (True, None)
    )
    assert_close(rolled_back, baseline, 0)


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_smooth_start_preserves_trained_embeddings(is_pretrained):
    factory, vectors = create_random_factory(), torch.randn(13, 8)
    model = UniBi(triples_factory=factory, entity_initializer=vectors if is_pretrained else None, embedding_dim=8)
    vectors = vectors if is_pretrained else model.get_entity_rows()[0].detach().clone()
    loop = OneVsAllTrainingLoop(model=model, triples_factory=factory, optimizer_kwargs={"lr": 0}, smooth_start=1)
    loop.train(factory, 1, continue_training=not is_pretrained)
    assert_close(model.get_entity_rows()[0].detach(), vectors, 0)


@pytest.mark.parametrize("model", ["UniBi", "ItoE"])
def test_recipe_changes_only_for_large_graphs_and_multiple_workers(model, monkeypatch):
    medium = GraphStatistics(50_000, 20, 500_000)
    settings, preset = create_settings(model, medium), get_model_class(model).preset_class(medium)
    assert merge_settings(settings, preset.create_settings()) == settings
    assert "smoothing" not in settings["training_loop_kwargs"]
    large, huge = (
        create_settings(model, x)["training_kwargs"] for x in (LARGE, GraphStatistics(2_000_000, 20, 18_000_000))
    )
    assert huge["num_epochs"] >= 8
    loop_kwargs = (
        create_settings(model, LARGE._replace(num_entities=x))["training_loop_kwargs"] for x in (200_000, 10**6, 10**7)
    )
    assert [x.get("near_candidates") for x in loop_kwargs] == [None, 3, 4]
    single_worker_batch_size = settings["training_kwargs"]["batch_size"]
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert create_settings(model, LARGE)["training_kwargs"]["batch_size"] == 4 * large["batch_size"]
    assert create_settings(model, medium)["training_kwargs"]["batch_size"] == 2 * single_worker_batch_size


def test_itoe_stays_curved_on_a_large_graph_with_hubs():
    ring = torch.stack([torch.arange(100), torch.zeros(100, dtype=torch.long), torch.arange(1, 101) % 100], 1)
    even, star_graph = (
        GraphStatistics.from_graph(Graph.from_factory(CoreTriplesFactory(x, 100, 1)))
        for x in (ring, ring * torch.tensor([1, 1, 0]))
    )
    assert even.evenness == 1 and star_graph.evenness == pytest.approx(2 * 100**0.5 / 100, abs=0.01)
    flat, curved = (
        create_settings("ItoE", LARGE._replace(evenness=x.evenness))["model_kwargs"] for x in (even, star_graph)
    )
    assert flat["curvature"] < 0.05 and curved["curvature"] > 0.5


def test_memory_check_includes_the_reranker(monkeypatch):
    monkeypatch.setattr("pykeen_itoe_unibi.recipes.get_memory_limit", lambda device: 5e9)
    # ItôE's peak memory on this graph is about 5 GB in training, and 6.3 GB when fitting the reranker.
    huge = GraphStatistics(2_000_000, 20, 18_000_000)
    require_memory(huge, create_settings("ItoE", huge, device="cpu"))
    with pytest.raises(ValueError, match="Train without evidence"):
        require_memory(huge, create_settings("ItoE", huge, evidence=True, device="cpu"))


def test_a_skewed_graph_has_hubs():
    degrees = skewed_graph(4000, 40_000).training.mapped_triples[:, 0::2].flatten().bincount()
    assert degrees.max() > 10 * degrees.median()
