"""Small graphs and models, and reference implementations of the papers' scoring functions in dense float64."""

from random import Random

import numpy as np
import torch
from pykeen.datasets import EagerDataset
from pykeen.triples import TriplesFactory

from pykeen_itoe_unibi import ItoE, UniBi

MANIFOLDS = ["euclidean", "sphere", "poincare", "hyperboloid"]
VARIANTS = {
    "O2": (UniBi, {"rotation": "O2", "gamma": 3.0}),
    "O3": (UniBi, {"rotation": "O3", "gamma": 3.0}),
    "unconstrained": (UniBi, {"gamma": 1.0, "entity_constraint": False, "relation_constraint": False}),
    **{name: (ItoE, {"manifold": name, "drift_width": 5, "learn_curvature": True}) for name in MANIFOLDS},
    "matrix": (ItoE, {"linear_drift": "matrix", "drift_depth": 2, "learn_curvature": False}),
    **{f"paper-{name}": (ItoE, {"manifold": name, "linear_drift": "none", "drift_width": 3}) for name in MANIFOLDS},
}


def create_random_factory(entities=13, relations=3, triples=60, inverse=True, seed=0):
    """Sample triples uniformly and deduplicate them. The labels are ``e0``, ``e1``, ... and ``r0``, ``r1``, ..."""
    generator = torch.Generator().manual_seed(seed)
    columns = [torch.randint(size, (triples,), generator=generator) for size in (entities, relations, entities)]
    labels = ({f"{kind}{i}": i for i in range(size)} for kind, size in (("e", entities), ("r", relations)))
    return TriplesFactory(torch.stack(columns, 1).unique(dim=0), *labels, create_inverse_triples=inverse)


def create_random_model(variant, factory=None, **kwargs):
    """Create a model from ``VARIANTS`` in evaluation mode, with normally distributed parameters."""
    cls, settings = VARIANTS[variant]
    model = cls(
        triples_factory=factory or create_random_factory(),
        embedding_dim=8,
        random_seed=0,
        **({"curvature": 0.5} if cls is ItoE else {}) | settings | kwargs,
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.3)
    return model.eval()


def _get_tables(representations):
    """Return each representation's parameter in float64: shape (max_id, *shape)."""
    return [next(x.parameters()).double().view(x.max_id, *x.shape) for x in representations]


def _create_rotation_matrix(parameters, block_size):
    """Convert complex numbers (``block_size`` 2) or quaternions (4) to a rotation matrix: (dim,) -> (dim, dim)."""
    components = parameters.view(block_size, -1)
    components = components / components.norm(dim=0)
    if block_size == 2:
        x, y = components
        rows = [[x, -y], [y, x]]
    else:
        p, q, u, v = components
        rows = [[p, -q, -u, -v], [q, p, v, -u], [u, -v, p, q], [v, u, -q, p]]
    return torch.cat([torch.cat([entry.diag() for entry in row], 1) for row in rows])


def compute_unibi_factors(model):
    """Return entity vectors of shape (num_entities, dim) and relation matrices of shape (num_relations, dim, dim)."""
    (entities,), settings = _get_tables(model.entity_representations), model.settings
    size = {"O2": 2, "O3": 4}[settings["rotation"]]
    relations = zip(*_get_tables(model.relation_representations), strict=True)
    matrices = torch.stack(
        [_create_rotation_matrix(a, size) @ xi.diag() @ _create_rotation_matrix(b, size) for a, xi, b in relations]
    )
    if settings["relation_constraint"]:
        matrices = matrices / torch.linalg.matrix_norm(matrices, 2, keepdim=True)
    return entities / entities.norm(dim=1, keepdim=True) if settings["entity_constraint"] else entities, matrices


def _add_mobius(x, y):
    """Return the Möbius sum in the unit Poincaré ball: (..., dim), (..., dim) -> (..., dim)."""
    xy, xx, yy = ((a * b).sum(-1, keepdim=True) for a, b in ((x, y), (x, x), (y, y)))
    return ((1 + 2 * xy + yy) * x + (1 - xx) * y) / (1 + 2 * xy + xx * yy)


def _to_point(manifold, x):
    """Map coordinates of shape (..., dim) to points of shape (..., dim), or (..., dim + 1) on the sphere.

    Points of both hyperbolic manifolds are in the Poincaré ball.
    """
    norm = x.norm(dim=-1, keepdim=True)
    if manifold == "sphere":
        return torch.cat([norm.cos(), norm.sin() * x / norm], -1)
    if manifold == "poincare":
        return (norm / 2).tanh() * x / norm
    return x if manifold == "euclidean" else x / (1 + (1 + norm**2).sqrt())


def _apply_exp_map(manifold, point, v):
    """Transport ``v``, of shape (..., dim), from the origin to ``point``, and apply the exponential map there.

    ``point`` and the result have shape (..., dim), or (..., dim + 1) on the sphere.
    """
    norm = v.norm(dim=-1, keepdim=True)
    if manifold == "euclidean":
        return point + v
    if manifold != "sphere":
        return _add_mobius(point, (norm / 2).tanh() * v / norm)
    pole, v = torch.eye(point.shape[-1], dtype=v.dtype)[0], torch.nn.functional.pad(v, (1, 0))
    transported = v - (point * v).sum(-1, keepdim=True) / (1 + point[..., :1]) * (pole + point)
    return norm.cos() * point + norm.sin() * transported / norm


def _compute_distance(manifold, x, y):
    """Return the geodesic distance between points: (..., point_dim), (..., point_dim) -> (...)."""
    if manifold == "euclidean":
        return (x - y).norm(dim=-1)
    return (x * y).sum(-1).acos() if manifold == "sphere" else 2 * _add_mobius(-x, y).norm(dim=-1).atanh()


def compute_all_scores(model):
    """Return the differentiable scores of all triples: shape (num_entities, num_relations, num_entities)."""
    settings = model.settings
    if isinstance(model, UniBi):
        entities, matrices = compute_unibi_factors(model)
        return settings["gamma"] * torch.einsum("hi,rij,tj->hrt", entities, matrices, entities)
    manifold, (x, head_bias, tail_bias) = settings["manifold"], _get_tables(model.entity_representations)
    parts = dict(zip(model.interaction.relation_parts, _get_tables(model.relation_representations), strict=True))
    hidden = x
    for layer in model.interaction.drift_layers[::2]:
        hidden = (hidden @ layer.weight.double().T + layer.bias.double()).relu()
    output = torch.einsum("hw,rwd->hrd", hidden, parts["drift_weight"]) / hidden.shape[1] ** 0.5 + parts["drift_bias"]
    if settings["linear_drift"] == "none":
        images = _apply_exp_map(manifold, _to_point(manifold, x)[:, None], output)
    else:
        linear = torch.stack([_create_rotation_matrix(a, 2) for a in parts["rotation"]]) * (
            1 + parts["scaling"][:, None]
        )
        linear = linear + parts.get("matrix", 0) / x.shape[1] ** 0.5
        images = _to_point(manifold, output + torch.einsum("hi,rij->hrj", x, linear))
    curvature = settings["curvature"] * parts.get("log_curvature", torch.zeros(model.num_relations)).exp()
    squared_distances = _compute_distance(manifold, images[:, :, None], _to_point(manifold, x)) ** 2
    return head_bias[:, None, None] + tail_bias - squared_distances / curvature[:, None]


def compute_gradients(value, model):
    """Return the gradient of the scalar ``value`` for each parameter, in its shape. It is zero for an unused one."""
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(value, parameters, allow_unused=True, retain_graph=True)
    return [torch.zeros_like(p) if g is None else g for p, g in zip(parameters, gradients, strict=True)]


def assert_close(actual, expected, tolerance=1e-4):
    """Compare tensors of equal shape and any dtype, with ``tolerance`` as both relative and absolute tolerance."""
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def generate_people_triples(count=240, seed=0):
    """Generate labelled triples with two rules: ``citizen of`` is ``born in`` then ``in``; ``spouse`` is symmetric."""
    random = Random(seed)
    rows = [(f"city{i}", "in", f"country{i % 12}") for i in range(60)]
    for i in range(count):
        city = random.randrange(60)
        rows += [(f"p{i}", "born in", f"city{city}"), (f"p{i}", "citizen of", f"country{city % 12}")]
        rows += [(f"p{i}", "gender", random.choice(["female", "male"])), (f"p{i}", "spouse", f"p{i ^ 1}")]
        rows += [(f"p{i}", "likes", f"film{film}") for film in random.sample(range(30), 2)]
    return rows


def create_people_dataset():
    """Split the people triples at random, without removing the leakage of the symmetric relation."""
    rows = generate_people_triples()
    Random(1).shuffle(rows)
    factory = TriplesFactory.from_labeled_triples(np.array(rows))
    splits = (rows[300:], rows[:150], rows[150:300])
    labels = {"entity_to_id": factory.entity_to_id, "relation_to_id": factory.relation_to_id}
    return EagerDataset(*(TriplesFactory.from_labeled_triples(np.array(split), **labels) for split in splits))
