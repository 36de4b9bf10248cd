"""ItôE's Theorem 1 and its corollaries."""

import pytest
import torch
from oracles import assert_close, create_random_factory
from pykeen.models import RotatE, TransE
from pykeen.triples import CoreTriplesFactory

from pykeen_itoe_unibi import ItoE, OneVsAllTrainingLoop

QUERIES = torch.cartesian_prod(torch.arange(13), torch.arange(3))


def create_euclidean_itoe(entities, linear_drift="none", hidden_weight=None, **parts):
    """Create a Euclidean ItôE model in which all parameters that are not given are zero.

    :param entities: the coordinates, shape: (13, 8).
    :param hidden_weight: the weight of the drift network's hidden layer, shape: (16, 8).
    :param parts: relation tables by name, each of shape (3, ...).
    """
    settings = {"manifold": "euclidean", "curvature": 1, "linear_drift": linear_drift, "drift_width": 16}
    model = ItoE(triples_factory=create_random_factory(inverse=False), embedding_dim=8, **settings)
    model.requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    next(model.entity_representations[0].parameters()).copy_(entities)
    for name, table in zip(model.interaction.relation_parts, model.relation_representations, strict=True):
        if name in parts:
            next(table.parameters()).copy_(parts[name].flatten(1))
    if hidden_weight is not None:
        model.interaction.drift_layers[0].weight.copy_(hidden_weight)
    return model


def get_embeddings(model):
    """Return the entity and relation embeddings: shapes (num_entities, dim) and (num_relations, dim)."""
    return model.entity_representations[0]().detach(), model.relation_representations[0]().detach()


def test_constant_drift_equals_transe():
    reference = TransE(
        triples_factory=create_random_factory(inverse=False), embedding_dim=8, scoring_fct_norm=2, random_seed=0
    )
    entities, relations = get_embeddings(reference)
    assert_close(
        create_euclidean_itoe(entities, drift_bias=relations).predict_t(QUERIES), -(reference.predict_t(QUERIES) ** 2)
    )


def test_rotation_drift_equals_rotate():
    reference = RotatE(triples_factory=create_random_factory(inverse=False), embedding_dim=4, random_seed=0)
    entities, relations = get_embeddings(reference)
    rotation = torch.cat([relations.real, -relations.imag], 1)
    model = create_euclidean_itoe(torch.cat([entities.real, entities.imag], 1), "rotation", rotation=rotation)
    assert_close(model.predict_t(QUERIES), -(reference.predict_t(QUERIES) ** 2))


def multiply_quaternions(x, y):
    """Return the Hamilton product, with the four components in contiguous chunks: (..., dim) each -> (..., dim)."""
    (a, b, c, d), (p, q, u, v) = x.chunk(4, -1), y.chunk(4, -1)
    parts = [a * p - b * q - c * u - d * v, a * q + b * p + c * v - d * u]
    return torch.cat([*parts, a * u - b * v + c * p + d * q, a * v + b * u - c * q + d * p], -1)


def test_drift_network_represents_quate_rotation():
    torch.manual_seed(0)
    entities, identity = torch.randn(13, 8), torch.eye(8)
    relations = torch.nn.functional.normalize(torch.randn(3, 4, 2), dim=1).flatten(1)
    drift = multiply_quaternions(identity, relations[:, None]) - identity
    # x = relu(x) - relu(-x), and the output layer is divided by the square root of its width.
    model = create_euclidean_itoe(
        entities, hidden_weight=torch.cat([identity, -identity]), drift_weight=4 * torch.cat([drift, -drift], 1)
    )
    assert_close(
        model.encode_queries(QUERIES).image, multiply_quaternions(entities[QUERIES[:, 0]], relations[QUERIES[:, 1]])
    )


NUM_ENTITIES = 48
PATTERNS = {
    "symmetric": [(i, 0, i ^ 1) for i in range(NUM_ENTITIES)],
    "inverse": [(i + NUM_ENTITIES // 2, 1, i) for i in range(NUM_ENTITIES // 2)]
    + [(i, 0, i + NUM_ENTITIES // 2) for i in range(NUM_ENTITIES // 2)],
    "composed": [(i + a, r, i + b) for a, r, b in ((0, 1, 1), (1, 2, 2), (0, 0, 2)) for i in range(0, NUM_ENTITIES, 3)],
    "one-to-many": [(i % 6, r, i) for r in (1, 0) for i in range(6, NUM_ENTITIES)],
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_relation_pattern_generalizes_to_held_out_triples(pattern):
    triples = torch.tensor(PATTERNS[pattern])
    is_held_out = torch.zeros(len(triples), dtype=torch.bool)
    is_held_out[[-1, -3, -5]] = True
    factory = CoreTriplesFactory(triples[~is_held_out], NUM_ENTITIES, 3, create_inverse_triples=True)
    settings = {"regularizer": "DURA", "regularizer_kwargs": {"weight": 0.1}, "drift_width": 4, "random_seed": 0}
    model = ItoE(triples_factory=factory, embedding_dim=4, manifold="euclidean", curvature=0.5, **settings)
    loop = OneVsAllTrainingLoop(model=model, triples_factory=factory, optimizer_kwargs={"lr": 0.05})
    loop.train(factory, 150, 512, use_tqdm=False)
    for h, r, t in triples[is_held_out].tolist():
        answers = [c for a, b, c in PATTERNS[pattern] if (a, b) == (h, r)]
        assert t in model.predict_t(torch.tensor([[h, r]]))[0].topk(len(answers)).indices
