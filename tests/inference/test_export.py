"""Export of entity and query vectors for inner-product search."""

import json

import numpy as np
import pytest
from oracles import create_random_model

import pykeen_itoe_unibi as kg


@pytest.mark.parametrize("variant", ["O2", "euclidean", "sphere", "poincare"])
def test_inner_products_of_exported_vectors_reproduce_ranking(variant, tmp_path):
    model, queries = create_random_model(variant), [["e3", "r1", None], [None, "r2", "e0"]]
    is_exact = variant in ("O2", "euclidean")
    if not is_exact:  # on a curved manifold, an inner product cannot represent the tail bias
        next(model.entity_representations[2].parameters()).data.zero_()
    kg.export(model, tmp_path, queries)
    metadata = json.loads((tmp_path / "embeddings.json").read_text())
    order = (-np.load(tmp_path / "query_vectors.npy") @ np.load(tmp_path / "entity_vectors.npy").T).argsort(1)
    table = kg.predict(model, queries=queries, k=13, include_known=True)
    assert np.array(metadata["entities"])[order].tolist() == [list(table["tail"][:13]), list(table["head"][13:])]
    assert metadata["inner_product_ranks_as_the_model"] == is_exact and metadata["geometry"]
