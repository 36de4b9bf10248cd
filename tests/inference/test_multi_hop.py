"""Multi-hop queries, compared with dense max-product inference."""

import itertools

import numpy as np
import pytest


@pytest.mark.parametrize("hops", [["born in", "in"], ["citizen of", "^in"], ["spouse", "born in", "^born in"]])
def test_probability_is_maximum_product_over_chains(predictor, scored_triples, hops):
    graph = predictor.model.graph
    dense = scored_triples.probability.fillna(0).to_numpy().reshape(len(graph.entities), -1, len(graph.entities))
    max_products = np.eye(len(dense))[graph.entities.label_to_id["p5"]]
    for hop in hops:
        matrix = dense[:, graph.relations.label_to_id[hop.lstrip("^")]]
        max_products = (max_products[:, None] * (matrix.T if hop[0] == "^" else matrix)).max(0)
    table = predictor.predict("p5", hops, k=8, include_known=True)
    # The tolerance covers the chains through candidates outside the shortlists.
    assert table.probability.tolist() == pytest.approx(np.sort(max_products)[::-1][:8], abs=2e-3)
    for row in table.itertuples():
        assert predictor.score_triples(row.chain).probability.prod() == pytest.approx(row.probability, abs=1e-4)
        assert all({a[0], a[2]} & {b[0], b[2]} for a, b in itertools.pairwise(row.chain)) and row.tail in row.chain[-1]
    assert not set(predictor.predict("p5", hops)["tail"]) & set(table["tail"][table.known])
    head_predictions = predictor.predict(None, hops, table["tail"][0], include_known=True, targets=["p5"])
    assert head_predictions.probability[0] == pytest.approx(table.probability[0], abs=1e-4)
