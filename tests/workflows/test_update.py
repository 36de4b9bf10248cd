"""Incremental updates of a trained model's triples, entities and relations."""

import copy
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from click.testing import CliRunner
from oracles import generate_people_triples
from pykeen.datasets import UMLS

import pykeen_itoe_unibi as kg
from pykeen_itoe_unibi.cli import main
from pykeen_itoe_unibi.reranking.rules import Rules
from pykeen_itoe_unibi.training.step import Step


def rename_virus(triples):
    """Return the triples with "virus" replaced by the new entity "phage"."""
    return [[label.replace("virus", "phage") for label in triple] for triple in triples]


@pytest.mark.parametrize("name", ["UniBi", "ItoE"])
def test_update_learns_new_entity_and_relation_without_forgetting(trained_results, name):
    model, dataset = copy.deepcopy(trained_results[name].model), UMLS()
    entity_triples = rename_virus(x for x in dataset.training.triples if "virus" in x)
    relation_triples = [(h, "brings about", t) for h, r, t in dataset.training.triples if r == "causes"]
    initial_mrr, predictor = kg.evaluate(model, dataset.testing)["mrr"], kg.Predictor(model)
    rng_state = torch.get_rng_state()
    summary = kg.update(model, entity_triples[::2] + relation_triples[::2])
    assert summary.loc[0, ["new_entities", "new_relations"]].tolist() == [1, 1]
    assert rng_state.equal(torch.get_rng_state())
    true_triples = [*rename_virus(split.triples) for split in dataset.factory_dict.values()]
    mrr = predictor.evaluate(dataset.testing, known=[model.graph.encode_triples(true_triples)])["mrr"]
    assert initial_mrr > 0.8 and mrr > initial_mrr - 0.02
    assert ["phage", "isa", predictor.predict("phage", "isa")["tail"][0]] in true_triples
    for unseen_triples in (entity_triples[1::2], relation_triples[1::2]):
        assert predictor.evaluate(unseen_triples)["mrr"] > 0.2  # a random ranking gives about 0.05


def test_new_entity_is_initialized_from_neighbors_and_oversampling_is_reweighted(trained_results, monkeypatch):
    model, compute_gradients, weight_sums = copy.deepcopy(trained_results["UniBi"].model), Step.compute_gradients, []
    new_id = model.num_entities

    def record_weights(self, batch):
        weight_sums.append([batch.weights[batch.tails == new_id].sum(), batch.weights.sum()])
        return compute_gradients(self, batch)

    monkeypatch.setattr(Step, "compute_gradients", record_weights)
    triples = rename_virus(x for x in UMLS().training.triples if "virus" in x)
    kg.update(model, triples, optimizer_kwargs={"lr": 1e-9})
    cosines = torch.cosine_similarity(model.get_entity_vectors()[:new_id], model.get_entity_vectors()[new_id:])
    assert (cosines > cosines[model.graph.entities.label_to_id["virus"]]).sum() < 14
    new_weight, total_weight = torch.tensor(weight_sums).sum(0)
    assert new_weight / total_weight == pytest.approx(len(triples) / (2 * len(model.graph.triples)), rel=0.3)


def test_reranker_reflects_added_and_removed_triples(reranked_result):
    model = copy.deepcopy(reranked_result.model)
    kg.update(model, [("eve", "born in", "city7"), ("eve", "gender", "female"), ("eve", "plays", "p0")])
    assert kg.predict(model, "eve", "citizen of", k=1)["tail"][0] == "country7"
    assert kg.explain(model, "eve", "citizen of", "country7").path[0][0] == ("eve", "born in", "city7")
    kg.update(model, [("eve", "citizen of", "country7")], remove=[("eve", "gender", "female")])
    table = kg.score_triples(model, [("eve", "citizen of", "country7"), ("eve", "gender", "female")])
    assert table.known.tolist() == [True, False] and table.probability[0] == 1 > table.probability[1]


def test_failed_update_leaves_model_unchanged(reranked_result, monkeypatch):
    model = copy.deepcopy(reranked_result.model)
    expected = kg.predict(model, "p0", "likes")
    known = model.graph.decode_triples(model.graph.triples[:1])
    for added, removed, message in (([("a", "", "b")], (), "blank"), (known, known, "both")):
        with pytest.raises(ValueError, match=message):
            kg.update(model, added, removed)
    monkeypatch.setattr(Rules, "mine", Mock(side_effect=RuntimeError("injected failure")))  # runs after fine-tuning
    with pytest.raises(RuntimeError, match="injected failure"):
        kg.update(model, [("eve", "likes", "film0")])
    assert kg.predict(model, "p0", "likes").equals(expected) and "eve" not in model.graph.entities.label_to_id


@pytest.mark.parametrize("fixture_name", ["format-1/unibi", "pickle-1/itoe"])
def test_update_command_accepts_format_1_model(fixture_name, tmp_path, monkeypatch):
    monkeypatch.setattr("pykeen_itoe_unibi.reranking.training._STEP_COUNTS", (10,))  # loading fits a reranker
    model_directory = shutil.copytree(Path(__file__).parents[1] / "fixtures" / fixture_name, tmp_path / "model")
    triples_path = tmp_path / "new.csv"
    triples_path.write_text("head,relation,tail\nperu,embassy,usa\nperu,embassy,uk\n")
    result = CliRunner().invoke(main, ["update", str(model_directory), str(triples_path)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert kg.score_triples(kg.load(model_directory), [("peru", "embassy", "uk")]).known[0]
    assert json.loads((model_directory / "metrics.json").read_text())["updates"][0]["new_entities"] == 1


@pytest.mark.parametrize(
    ("has_test_file", "learn_held_out", "num_excluded"), [(False, None, 0), (True, None, 20), (True, True, 0)]
)
def test_train_learns_sampled_splits_by_default(has_test_file, learn_held_out, num_excluded, tmp_path, monkeypatch):
    monkeypatch.setattr("pykeen_itoe_unibi.reranking.training._STEP_COUNTS", (10,))
    triples = generate_people_triples(20)
    splits = {"train": triples[:-20], "test": triples[-20:]} if has_test_file else {"train": triples}
    for name, split in splits.items():
        (tmp_path / f"{name}.tsv").write_text("".join("\t".join(triple) + "\n" for triple in split))
    settings = {"training_kwargs": {"num_epochs": 2}, "model_kwargs": {"embedding_dim": 4}}
    metrics = kg.train(tmp_path, tmp_path / "model", learn_held_out=learn_held_out, **settings)
    assert metrics["triples_ranked"] == (20 if has_test_file else len(triples) // 10)
    assert "before it learned" in metrics["describes"]
    assert len(kg.load(tmp_path / "model").graph.triples) == len(triples) - num_excluded
