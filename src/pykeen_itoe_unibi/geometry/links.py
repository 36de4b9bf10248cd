"""Link functions: elementwise maps from an inner product to a squared geodesic distance.

A link function overwrites its argument with its value, and returns the value and the derivative. The tiled loss uses
both directly; :func:`apply_link` exposes them to autograd.

``log1p``, ``rsqrt`` and ``atan2`` replace ``acosh``, ``sqrt`` and ``acos``, which are much slower on a CPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

type Link = Callable[[Tensor], tuple[Tensor, Tensor]]


def squared_acosh(cosh: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the squared hyperbolic distance d² in place.

    :param cosh: shape: (...), cosh d. It is overwritten.
    :return: d² and its derivative 2d / sinh d, each of shape (...).
    """
    cosh_minus_one = cosh.sub_(1).clamp_min_(1e-20)
    sinh_squared = (cosh_minus_one + 2).mul_(cosh_minus_one)
    inverse_sinh = sinh_squared.rsqrt()
    distance = cosh_minus_one.addcmul_(sinh_squared, inverse_sinh).log1p_()
    derivative = inverse_sinh.mul_(distance).mul_(2)
    return distance.mul_(distance), derivative


def squared_acos(cos: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the squared spherical distance d² in place.

    :param cos: shape: (...), cos d. It is overwritten.
    :return: d² and its derivative -2d / sin d, each of shape (...). The derivative is clamped at the antipode.
    """
    sin_squared = (1 - cos).mul_(1 + cos).clamp_min_(1e-14)
    inverse_sin = sin_squared.rsqrt()
    distance = torch.atan2(sin_squared.mul_(inverse_sin), cos, out=cos)
    derivative = inverse_sin.mul_(distance).clamp_max_(1e4).mul_(-2)
    return distance.mul_(distance), derivative


class _ApplyLink(torch.autograd.Function):
    """A link function with its analytic derivative. All tensors have the same shape: (...)."""

    @staticmethod
    def forward(ctx: Any, inner_products: Tensor, link: Link) -> Tensor:
        value, derivative = link(inner_products.clone())
        ctx.save_for_backward(derivative)
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None


def apply_link(link: Link, inner_products: Tensor) -> Tensor:
    """Apply a link function, with support for autograd.

    :param link: the link function.
    :param inner_products: shape: (...). It is overwritten unless it requires a gradient.
    :return: shape: (...), the squared distances.
    """
    if inner_products.requires_grad:
        return _ApplyLink.apply(inner_products, link)
    if not (inner_products.is_cpu and inner_products.is_contiguous()):
        return link(inner_products)[0]
    for chunk in inner_products.view(-1).split(2**17):  # keeps the link function's temporaries in the CPU cache
        link(chunk)
    return inner_products
