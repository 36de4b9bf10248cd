"""Euclidean space, the sphere, the Poincaré ball and the hyperboloid, at unit curvature.

A point is stored as ``dim`` unconstrained *coordinates*, so any optimizer keeps it on the manifold. A tangent vector is
expressed in the orthonormal frame that is parallel-transported from the origin along the geodesic, so a standard normal
vector is isotropic noise at every point. Curvature c rescales a manifold by 1/√c, which only divides squared distances
by c.

Pickled interactions refer to the classes in this module by name.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ..utils import squared_norm
from .links import Link, squared_acos, squared_acosh

#: The maximum distance of a hyperbolic point from the origin. Beyond it, float32 cannot resolve nearby points.
MAX_RADIUS = 8.0
_MAX_SINH = torch.tensor(MAX_RADIUS).sinh().item()


def _compute_norm(vectors: Tensor) -> Tensor:
    """Compute a norm that is positive and differentiable at the origin. shape: (..., dim) -> (..., 1)."""
    return (squared_norm(vectors).unsqueeze(-1) + 1e-20).sqrt()


class Manifold(ABC):
    """A manifold whose squared distance factorizes as ``link(to_query_vector(x) · to_candidate_vector(y))``."""

    #: The link function. ``None`` is the identity.
    link: Link | None = None
    #: The sign of the curvature.
    sign = 0
    #: Describes the output of :meth:`to_point` in exported metadata.
    description: str

    @abstractmethod
    def to_point(self, x: Tensor) -> Tensor:
        """Convert coordinates to a point in the manifold's standard model.

        :param x: shape: (..., dim), coordinates.
        :return: shape: (..., dim + 1) on the sphere and the hyperboloid, otherwise (..., dim).
        """

    @abstractmethod
    def exp(self, x: Tensor, tangent: Tensor) -> Tensor:
        """Apply the exponential map.

        :param x: shape: (..., dim), the coordinates of the base point.
        :param tangent: shape: (..., dim), a tangent vector at ``x``.
        :return: shape: (..., dim), the coordinates of the geodesic's end point.
        """

    @abstractmethod
    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """Apply the logarithmic map.

        :param x: shape: (..., dim), the coordinates of the base point.
        :param y: shape: (..., dim), the coordinates of the target point.
        :return: shape: (..., dim), the tangent vector at ``x`` that :meth:`exp` maps to ``y``.
        """

    @abstractmethod
    def to_query_vector(self, x: Tensor) -> Tensor:
        """Compute the left factor of the squared distance.

        :param x: shape: (..., dim), coordinates.
        :return: shape: (..., dim + 2) in Euclidean space, otherwise (..., dim + 1).
        """

    @abstractmethod
    def to_candidate_vector(self, y: Tensor) -> Tensor:
        """Compute the right factor of the squared distance.

        :param y: shape: (..., dim), coordinates.
        :return: shape: (..., dim + 2) in Euclidean space, otherwise (..., dim + 1).
        """


class Euclidean(Manifold):
    """Euclidean space. The coordinates are the point."""

    description = "points of Euclidean space"

    def to_point(self, x: Tensor) -> Tensor:
        return x

    def exp(self, x: Tensor, tangent: Tensor) -> Tensor:
        return x + tangent

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x

    def to_query_vector(self, x: Tensor) -> Tensor:
        norm = squared_norm(x).unsqueeze(-1)
        return torch.cat([-2 * x, norm, torch.ones_like(norm)], dim=-1)

    def to_candidate_vector(self, y: Tensor) -> Tensor:
        norm = squared_norm(y).unsqueeze(-1)
        return torch.cat([y, torch.ones_like(norm), norm], dim=-1)


class _Curved(Manifold):
    """The surface t² + sign·‖s‖² = 1 with its origin at (1, 0).

    A point in the ambient space is a pair: the time component t of shape (..., 1), and the spatial component s of shape
    (..., dim).
    """

    @abstractmethod
    def _exp_at_origin(self, tangent: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the exponential map at the origin. shape: (..., dim) -> (..., 1), (..., dim)."""

    @abstractmethod
    def _log_at_origin(self, t: Tensor, s: Tensor) -> Tensor:
        """Apply the logarithmic map at the origin. shape: (..., 1), (..., dim) -> (..., dim)."""

    def _to_ambient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Convert coordinates to an ambient point. shape: (..., dim) -> (..., 1), (..., dim)."""
        return self._exp_at_origin(x)

    def _to_coordinates(self, t: Tensor, s: Tensor) -> Tensor:
        """Convert an ambient point to coordinates. shape: (..., 1), (..., dim) -> (..., dim)."""
        return self._log_at_origin(t, s)

    def _translate_point(self, t: Tensor, s: Tensor, other_t: Tensor, other_s: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the isometry that maps the origin to (t, s) to the other point. shape: (..., 1), (..., dim) each."""
        inner = self.sign * (s * other_s).sum(-1, keepdim=True)
        return t * other_t - inner, other_s + s * (other_t - inner / (1 + t).clamp_min(1e-6))

    def to_point(self, x: Tensor) -> Tensor:
        return self.to_candidate_vector(x)

    def exp(self, x: Tensor, tangent: Tensor) -> Tensor:
        return self._to_coordinates(*self._translate_point(*self._to_ambient(x), *self._exp_at_origin(tangent)))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        t, s = self._to_ambient(x)
        return self._log_at_origin(*self._translate_point(t, -s, *self._to_ambient(y)))

    def to_query_vector(self, x: Tensor) -> Tensor:
        t, s = self._to_ambient(x)
        return torch.cat([t, self.sign * s], dim=-1)

    def to_candidate_vector(self, y: Tensor) -> Tensor:
        return torch.cat(self._to_ambient(y), dim=-1)


class Sphere(_Curved):
    """The unit sphere. The coordinates are a tangent vector at the pole."""

    description = "points of the unit sphere; distance = acos(x·y)"
    sign = 1
    link = staticmethod(squared_acos)

    def _exp_at_origin(self, tangent: Tensor) -> tuple[Tensor, Tensor]:
        angle = _compute_norm(tangent)
        return angle.cos(), tangent * (angle.sin() / angle)

    def _log_at_origin(self, t: Tensor, s: Tensor) -> Tensor:
        # The direction is undefined at the antipode, where s is zero. The perturbation selects one.
        s = torch.where((t < 0) & (_compute_norm(s) < 1e-7), s + 1e-7, s)
        sin = _compute_norm(s)
        return s * (torch.atan2(sin, t) / sin)


class _Hyperbolic(_Curved):
    """Hyperbolic space, with points clamped to :data:`MAX_RADIUS`."""

    sign = -1
    link = staticmethod(squared_acosh)

    def _exp_at_origin(self, tangent: Tensor) -> tuple[Tensor, Tensor]:
        norm = _compute_norm(tangent)
        radius = norm.clamp_max(MAX_RADIUS)
        return radius.cosh(), tangent * (radius.sinh() / norm)

    def _log_at_origin(self, t: Tensor, s: Tensor) -> Tensor:
        sinh = _compute_norm(s)
        return s * (sinh.asinh() / sinh)


class Poincare(_Hyperbolic):
    """The Poincaré ball. The coordinates are a tangent vector at the origin; distances use the hyperboloid model."""

    description = "points of the unit Poincaré ball; distance = acosh(1 + 2|x-y|² / ((1-|x|²)(1-|y|²)))"

    def to_point(self, x: Tensor) -> Tensor:
        t, s = self._to_ambient(x)
        return s / (1 + t)


class Hyperboloid(_Hyperbolic):
    """The hyperboloid (Lorentz) model. The coordinates are the point's spatial component."""

    description = "points of the unit hyperboloid, time coordinate first; distance = acosh(x0·y0 - x1·y1 - x2·y2 ...)"

    def _to_ambient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        norm = squared_norm(x).unsqueeze(-1)
        scale = (norm / _MAX_SINH**2).clamp_min(1).rsqrt()
        return (1 + norm.clamp_max(_MAX_SINH**2)).sqrt(), x * scale

    def _to_coordinates(self, t: Tensor, s: Tensor) -> Tensor:
        return s


#: The manifolds by their lower-case class name.
MANIFOLDS: dict[str, Manifold] = {cls.__name__.lower(): cls() for cls in (Euclidean, Sphere, Poincare, Hyperboloid)}
