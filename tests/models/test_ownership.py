"""A model's predictions always come from its present weights, its own class and its own reranker."""

import copy

import pandas as pd
import pytest
import torch
from oracles import create_people_dataset, create_random_factory, create_random_model
from pykeen.pipeline import pipeline

import pykeen_itoe_unibi as kg
from pykeen_itoe_unibi.storage import copy_to_graph


class ShiftedUniBi(kg.UniBi):
    """Fixes a setting of its parent, has an argument and a parameter of its own, and overrides ``score_t``."""

    def __init__(self, *, factor, **kwargs):
        super().__init__(rotation="O3", **kwargs)
        self._factor = factor
        self.shift = torch.nn.Parameter(torch.randn(self.num_entities))

    def score_t(self, hr_batch, **kwargs):
        return self._factor * super().score_t(hr_batch, **kwargs) + self.shift


@pytest.fixture
def subclass_model():
    return ShiftedUniBi(triples_factory=create_random_factory(), factor=-1.0, embedding_dim=8, random_seed=0)


def get_expected_tails(model):
    """The labels of the tails of (e1, r0, ?) in the order of PyKEEN's ``predict_t``."""
    return [f"e{i}" for i in model.predict_t(torch.tensor([[1, 0]]))[0].argsort(descending=True).tolist()]


def train_with_loop(model):
    loop = kg.OneVsAllTrainingLoop(model=model, triples_factory=model.triples_factory, optimizer_kwargs={"lr": 0.1})
    loop.train(model.triples_factory, 3, continue_training=True)


def train_with_fused_optimizer(model):
    """It neither notifies the model nor advances the tensors' version counters."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.3, fused=True)
    model.score_hrt(model.graph.triples).sum().backward()
    optimizer.step()


@torch.no_grad()
def swap_entity_rows(model):
    table = next(model.entity_representations.parameters())
    table[[2, 3]] = table[[3, 2]]


def load_other_weights(model):
    model.load_state_dict({name: x.flip(0) if x.ndim else x for name, x in model.state_dict().items()})


@pytest.mark.parametrize("change", [train_with_loop, train_with_fused_optimizer, swap_entity_rows, load_other_weights])
@pytest.mark.parametrize("variant", ["O2", "poincare"])
def test_a_predictor_follows_a_change_of_weights(variant, change):
    predictor = kg.Predictor(model := create_random_model(variant))
    before = predictor.predict("e1", "r0", k=13, include_known=True)["tail"].tolist()
    change(model)
    after = predictor.predict("e1", "r0", k=13, include_known=True)["tail"].tolist()
    assert after == get_expected_tails(model) != before


def test_a_predictor_encodes_the_entities_once_while_nothing_changes(monkeypatch):
    predictor = kg.Predictor(model := create_random_model("poincare"))
    monkeypatch.setattr(model.interaction, "encode_candidates", None)
    assert len(predictor.predict("e1", "r0", k=3)) == len(predictor.predict("e2", "r1", k=3)) == 3


def test_predictions_use_the_score_t_of_a_subclass(subclass_model):
    table = kg.predict(subclass_model, "e1", "r0", k=13, include_known=True)
    expected_scores = subclass_model.predict_t(torch.tensor([[1, 0]]))[0].sort(descending=True).values.tolist()
    assert table["tail"].tolist() == get_expected_tails(subclass_model)
    assert table.score.tolist() == pytest.approx(expected_scores, abs=1e-4)
    assert kg.score_triples(subclass_model, table).score.tolist() == pytest.approx(expected_scores, abs=1e-4)


@pytest.mark.parametrize("as_pickle", [False, True])
def test_a_subclass_reloads_as_itself(subclass_model, as_pickle, tmp_path):
    if as_pickle:
        torch.save(subclass_model, tmp_path / "trained_model.pkl")
    else:
        kg.save(subclass_model, tmp_path)
    assert type(loaded := kg.load(tmp_path)) is ShiftedUniBi and loaded.settings == subclass_model.settings
    pd.testing.assert_frame_equal(*(kg.predict(x, "e1", "r0") for x in (loaded, subclass_model)))


def test_a_subclass_that_is_not_imported_is_named_in_the_error(tmp_path):
    cls = type("UniBi", (kg.UniBi,), {"__module__": "their_package"})
    kg.save(cls(triples_factory=create_random_factory(), embedding_dim=8, random_seed=0), tmp_path)
    cls.__name__ = "Renamed"  # as in a process that has not imported it
    with pytest.raises(ValueError, match="their_package.UniBi: import it"):
        kg.load(tmp_path)


def test_a_subclass_trains_by_the_recipe_and_survives_an_update():
    cls = type("PlainSubclass", (kg.UniBi,), {})
    arguments = kg.recipe(cls, "Nations", training_kwargs={"num_epochs": 1}, model_kwargs={"embedding_dim": 8})
    model = pipeline(**arguments, random_seed=0).model
    kg.update(model, [("atlantis", "embassy", "usa")])
    assert type(model) is cls and len(kg.predict(model, "atlantis", "embassy", k=3)) == 3


def test_a_state_dict_carries_the_reranker(reranked_result):
    source, queries = reranked_result.model, create_people_dataset().testing.mapped_triples[:20, :2]
    target = kg.UniBi(triples_factory=source.triples_factory, **source.settings, random_seed=1)
    state_dict = {name: x.clone() for name, x in source.state_dict().items() if not name.startswith("regularizer")}
    target.load_state_dict(state_dict)
    assert target.is_reranking() and torch.equal(target.predict_t(queries), source.predict_t(queries))


def test_loading_weights_alone_keeps_a_matching_reranker_and_warns_of_another(reranked_result, caplog):
    model = copy.deepcopy(reranked_result.model)
    kg.calibrate(model, negatives=[(f"film{i}", "gender", "male") for i in range(20)])
    expected, weights = kg.predict(model, "p1", "likes"), dict(model.named_parameters()) | dict(model.named_buffers())
    for state_dict in (model.state_dict(), weights):
        model.load_state_dict(state_dict)
        pd.testing.assert_frame_equal(kg.predict(model, "p1", "likes"), expected)
    assert "Discarding" not in caplog.text
    model.load_state_dict({name: -x for name, x in weights.items()})
    assert model.state.reranker is None and "Discarding the reranker" in caplog.text


def test_prediction_and_evaluation_rerank_the_same_shortlist(reranked_result):
    """The answers that `predict` can give are those that `predict_t` reranks, less the held-out and untrained ones."""
    model, graph, num_with_held_out = reranked_result.model, reranked_result.model.graph, 0
    for head, relation, _ in model.state.validation[:40].tolist():
        if not graph.trained_masks[0][head]:
            continue
        scores = model.predict_t(torch.tensor([[head, relation]]))[0]
        shortlist = (scores.abs() <= 40).nonzero().flatten()  # the range of the reranker's logits
        triples = torch.stack([torch.full_like(shortlist, head), torch.full_like(shortlist, relation), shortlist], 1)
        eligible = shortlist[~graph.known_index.contains(triples) & graph.is_trained(triples)]
        table = kg.predict(model, graph.entities.labels[head], graph.relations.labels[relation], k=len(eligible))
        assert set(table["tail"]) == set(graph.entities.labels[eligible.numpy()]) and len(shortlist) == 80
        num_with_held_out += len(eligible) < 80
    assert num_with_held_out > 20


def test_a_copy_for_an_update_encodes_queries_without_noise():
    """New entities are initialized from its query encodings."""
    model, queries = create_random_model("poincare", diffusion="both"), torch.tensor([[1, 0], [2, 3]])
    grown = copy_to_graph(model, model.graph.with_triples([("e1", "r0", "new")]))
    assert grown.num_entities == 14 and torch.equal(*(x.encode_queries(queries).image for x in (grown, model)))
