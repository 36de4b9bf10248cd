"""Explanations of reranked triples, and the listing of mined rules."""

import copy
from dataclasses import replace

import numpy as np
from oracles import create_people_dataset

import pykeen_itoe_unibi as kg


def test_ablating_explanation_paths_lowers_probability_more_than_control(model):
    dataset, path_drops, control_drops = create_people_dataset(), [], []
    training_triples = set(map(tuple, dataset.training.triples))
    for h, r, t in [x for x in dataset.testing.triples if x[1] == "citizen of"][:12]:
        table = kg.explain(model, h, r, t, k=2)
        assert {*path for path in table.path} <= training_triples
        path_triples = {*path for path in table.path[table.kind == "path"]}
        control_triples = [x for x in sorted(training_triples - path_triples) if {h, t} & {x[0], x[2]}]
        for removed, drops in ((path_triples, path_drops), (control_triples[: len(path_triples)], control_drops)):
            ablated = copy.deepcopy(model)
            ablated.state = replace(ablated.state, graph=ablated.graph.with_triples(removed=list(removed)))
            drops.append(table.probability[0] - kg.score_triples(ablated, [(h, r, t)]).probability[0])
    assert np.mean(path_drops) > np.mean(control_drops) + 0.2


def test_rules_are_formatted_with_support_counts(model):
    rule = "If X born in A and A in Y, then X citizen of Y"
    row = kg.rules(model, "citizen of").set_index("rule").loc[rule]
    assert row.held == row.tried > 100
    h, r, t = kg.discover(model, "citizen of", 1).loc[0, ["head", "relation", "tail"]]
    reason = kg.explain(model, h, r, t).set_index("rule").loc[f"{rule}: held in {row.held} of {row.tried} cases"]
    assert (reason.path[0][:2], reason.path[1][1:]) == ((h, "born in"), ("in", t))
    assert kg.explain(model, "film0", "in", "film0").kind[0] == "embeddings"
