"""The manifolds against textbook closed forms in float64, and against algebraic laws."""

import pytest
import torch
from oracles import assert_close

from pykeen_itoe_unibi.geometry.links import apply_link
from pykeen_itoe_unibi.geometry.manifolds import MANIFOLDS


def compute_inner_product(x, y):
    return (x * y).sum(-1)


def compute_minkowski_product(x, y):
    return compute_inner_product(x[..., 1:], y[..., 1:]) - x[..., 0] * y[..., 0]


def compute_poincare_distance(x, y):
    denominator = (1 - compute_inner_product(x, x)) * (1 - compute_inner_product(y, y))
    return (1 + 2 * compute_inner_product(x - y, x - y) / denominator).acosh()


DISTANCES = {
    "euclidean": lambda x, y: (x - y).norm(dim=-1),
    "sphere": lambda x, y: compute_inner_product(x, y).acos(),
    "poincare": compute_poincare_distance,
    "hyperboloid": lambda x, y: (-compute_minkowski_product(x, y)).acosh(),
}
MEMBERSHIP_TESTS = {
    "euclidean": lambda x: x.isfinite(),
    "sphere": lambda x: (x.norm(dim=-1) - 1).abs() < 1e-12,
    "poincare": lambda x: x.norm(dim=-1) < 1,
    "hyperboloid": lambda x: ((compute_minkowski_product(x, x) + 1).abs() < 1e-12) & (x[..., 0] > 0),
}
pytestmark = pytest.mark.parametrize("name", MANIFOLDS)


def compute_squared_distance(manifold, x, y):
    """Evaluate the factorized distance. shape: (..., dim), (..., dim) -> (...)."""
    inner_products = compute_inner_product(manifold.to_query_vector(x), manifold.to_candidate_vector(y))
    return inner_products if manifold.link is None else apply_link(manifold.link, inner_products)


def sample_coordinates(count=2):
    """Return random coordinates. shape: (count, 200, 5)."""
    return 0.4 * torch.randn(count, 200, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_points_and_distances_match_the_closed_forms(name):
    manifold, (x, y) = MANIFOLDS[name], sample_coordinates()
    assert MEMBERSHIP_TESTS[name](manifold.to_point(x)).all()
    assert_close(
        compute_squared_distance(manifold, x, y), DISTANCES[name](manifold.to_point(x), manifold.to_point(y)) ** 2, 1e-8
    )


def test_the_distance_is_a_metric(name):
    x, y, z = sample_coordinates(3)
    xy, yx, yz, xz, xx = (
        compute_squared_distance(MANIFOLDS[name], *pair).abs().sqrt()
        for pair in ((x, y), (y, x), (y, z), (x, z), (x, x))
    )
    assert_close(xy, yx, 1e-10)
    assert (xx < 1e-6).all() and (xy > 1e-2).all() and (xz <= xy + yz).all()


def test_exp_follows_the_geodesic(name):
    """The point at time t divides the distance in the ratio t : 1 - t, which holds on a geodesic only."""
    manifold, (x, y) = MANIFOLDS[name], sample_coordinates()
    start, end, intermediate = map(manifold.to_point, (x, y, manifold.exp(x, 0.3 * manifold.log(x, y))))
    assert_close(DISTANCES[name](start, intermediate), 0.3 * DISTANCES[name](start, end), 1e-8)
    assert_close(DISTANCES[name](intermediate, end), 0.7 * DISTANCES[name](start, end), 1e-8)


def test_exp_preserves_the_tangent_norm_and_log_inverts_it(name):
    manifold, (x, tangent) = MANIFOLDS[name], sample_coordinates()
    y = manifold.exp(x, tangent)
    assert_close(compute_squared_distance(manifold, x, y), tangent.square().sum(-1), 1e-8)
    assert_close(manifold.log(x, y), tangent, 1e-8)


@pytest.mark.parametrize("length", [0, 1e-8, 1, torch.pi / 2, torch.pi, 8, 50, 1e6])
@pytest.mark.parametrize("sign", [1, -1, 0])
def test_identical_antipodal_and_boundary_points_are_finite_in_float32(name, length, sign):
    manifold, x = MANIFOLDS[name], torch.full((1, 4), length / 2, requires_grad=True)
    y = (sign * x.detach()).requires_grad_()
    value = compute_squared_distance(manifold, manifold.exp(x, manifold.log(x, y)), y) + compute_squared_distance(
        manifold, x, y
    )
    assert all(part.isfinite().all() for part in (value, *torch.autograd.grad(value.sum(), [x, y])))
