"""Common PyKEEN usage: relation prediction, custom representations, triples factories, HPO and pickles."""

import copy
import io
import pickletools
import zipfile
from typing import get_type_hints

import numpy as np
import pytest
import torch
from oracles import assert_close, compute_all_scores, create_random_factory, create_random_model
from pykeen import predict
from pykeen.datasets import Nations
from pykeen.hpo import hpo_pipeline
from pykeen.nn import TextRepresentation
from pykeen.nn.init import PretrainedInitializer
from pykeen.pipeline import pipeline
from pykeen.triples import TriplesFactory

import pykeen_itoe_unibi as api

parametrize_models = pytest.mark.parametrize("name", ["ItoE", "UniBi"])
SHORT_RUN_KWARGS = {
    "training_kwargs": {"num_epochs": 2, "use_tqdm": False},
    "evaluation_kwargs": {"use_tqdm": False},
    "device": "cpu",
}


@pytest.mark.parametrize("targets", [None, ["r2", "r1"]])
@pytest.mark.parametrize("inverse", [False, True])
def test_predict_target_labels_relations_correctly(inverse, targets):
    model = create_random_model("O2", create_random_factory(inverse=inverse))
    h, r, t = next(x for x in model.graph.triples.tolist() if x[1] == 1)
    arguments = {"head": f"e{h}", "tail": f"e{t}", "targets": targets, "triples_factory": model.triples_factory}
    table = predict.predict_target(model, **arguments).add_membership_columns(training=model.triples_factory).df
    assert sorted(table.relation_label) == sorted(targets or ["r0", "r1", "r2"])
    for row in table.itertuples():
        assert row.relation_label == f"r{row.relation_id}"
        assert row.score == pytest.approx(
            compute_all_scores(model)[h, row.relation_id * (1 + inverse), t].item(), abs=1e-4
        )
        assert row.in_training == ([h, row.relation_id, t] in model.graph.triples.tolist())


@parametrize_models
def test_pretrained_initializer_sets_embedding_dim(name):
    vectors = torch.randn(14, 6)
    settings = {
        "model_kwargs": {"entity_initializer": PretrainedInitializer(vectors)},
        "optimizer_kwargs": {"lr": 1e-6},
    }
    model = pipeline(**api.recipe(name, "Nations", **settings, **SHORT_RUN_KWARGS)).model
    assert_close(model.get_entity_rows()[0], vectors, 1e-3)


@parametrize_models
def test_text_representations_train_and_are_stored_as_vectors(name, tmp_path):
    options = {"labels": sorted(Nations().entity_to_id), "encoder": "characterembedding", "encoder_kwargs": {"dim": 8}}
    settings = {"entity_representations": TextRepresentation, "entity_representations_kwargs": options}
    result = pipeline(**api.recipe(name, "Nations", model_kwargs=settings, **SHORT_RUN_KWARGS), random_seed=0)
    assert result.losses[-1] < result.losses[0]
    api.save(result, tmp_path / "saved")
    result.save_model(tmp_path / "trained_model.pkl")
    queries = Nations().testing.mapped_triples[:, :2]
    for restored in (api.load(tmp_path / "saved"), api.load(tmp_path), copy.deepcopy(result.model)):
        assert_close(restored.predict_t(queries), result.model.predict_t(queries))


def test_recipe_accepts_factories_with_different_id_mappings():
    dataset = Nations()
    separate_factory = TriplesFactory.from_labeled_triples(
        np.array([*dataset.testing.triples[:5], ["peru", "embassy", "usa"]])
    )
    prepared = api.recipe("UniBi", training=dataset.training, validation=dataset.validation, testing=separate_factory)[
        "dataset"
    ]
    assert sorted(prepared.testing.triples.tolist()) == sorted(separate_factory.triples.tolist())
    assert prepared.testing.entity_to_id == prepared.training.entity_to_id
    assert prepared.training.mapped_triples.equal(dataset.training.mapped_triples)
    for arguments in (
        api.recipe("ItoE", dataset.training),
        api.recipe("ItoE", training=dataset.training, testing=separate_factory),
    ):
        assert arguments["dataset"].validation.num_triples > 100 < arguments["dataset"].training.num_triples < 1592


@pytest.mark.parametrize("evaluator", ["FastRankBased", "RankBased"])
def test_large_graph_validates_on_sample_and_respects_filter_option(evaluator, monkeypatch):
    monkeypatch.setattr("pykeen_itoe_unibi.recipes.get_ranking_budget", lambda num_entities: 10)
    monkeypatch.setattr("pykeen_itoe_unibi.recipes._MAX_HASHED_TRIPLES", 0)
    dataset, arguments = Nations(), api.recipe("ItoE", "Nations", evaluator=evaluator, **SHORT_RUN_KWARGS)
    result, unfiltered = (pipeline(**arguments, random_seed=0, filter_validation_when_testing=x) for x in (True, False))
    assert result.stopper.evaluation_triples_factory.num_triples == 10
    assert result.get_metric("mrr") == pytest.approx(api.evaluate(result.model, dataset.testing)["mrr"])
    expected = api.FastRankBasedEvaluator().evaluate(
        result.model, dataset.testing.mapped_triples, additional_filter_triples=dataset.training.mapped_triples
    )
    assert result.get_metric("mrr") > unfiltered.get_metric("mrr") == pytest.approx(expected.get_metric("mrr"))


@parametrize_models
def test_hpo_searches_around_recipe_values_except_overrides(name):
    arguments = api.recipe(
        name, "Nations", model_kwargs={"embedding_dim": 8}, regularizer_kwargs={"weight": 0.1}, **SHORT_RUN_KWARGS
    )
    distributions = hpo_pipeline(**arguments, n_trials=1).study.trials[0].distributions
    assert {"ItoE": "model.curvature", "UniBi": "model.gamma"}[
        name
    ] in distributions and "regularizer.weight" not in distributions
    assert distributions["optimizer.lr"].high == pytest.approx(3 * dict(arguments["optimizer_kwargs"])["lr"])


def test_pickle_references_only_public_module(reranked_result):
    torch.save(reranked_result.model, buffer := io.BytesIO())
    archive = zipfile.ZipFile(buffer)
    names = {x for code, x, _ in pickletools.genops(archive.read(archive.namelist()[0])) if code.name == "GLOBAL"}
    assert {x for x in names if "itoe_unibi" in x} == {
        "pykeen_itoe_unibi.public UniBi",
        "pykeen_itoe_unibi.public DURARegularizer",
    }


def test_loaded_model_continues_training(trained_results, tmp_path):
    api.save(trained_results["UniBi"], tmp_path)
    model = api.load(tmp_path)
    validation = model.state.validation
    initial_mrr = api.evaluate(model, validation)["mrr"]
    assert initial_mrr > 0.3  # an untrained model has an MRR of 0.05
    loop = api.OneVsAllTrainingLoop(model=model, triples_factory=model.triples_factory, max_steps=2)
    loop.train(model.triples_factory, continue_training=True)
    assert api.evaluate(model, validation)["mrr"] == pytest.approx(initial_mrr, abs=0.03)


def test_public_names_resolve_and_predictor_return_types_match_functions():
    assert all(getattr(api, name).__name__ == name for name in api.__all__)
    metrics = "evaluate", "rank_triples", "relation_metrics", "reliability"
    for name in ("predict", "score_triples", "discover", "explain", "rules", *metrics):
        assert get_type_hints(getattr(api.Predictor, name))["return"] == get_type_hints(getattr(api, name))["return"]
