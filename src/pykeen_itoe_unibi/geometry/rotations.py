"""Block-diagonal rotation matrices.

A vector of dimension ``dim = k * n`` has n blocks of size k. Component i of block b has the index ``i * n + b``,
so every operation runs over contiguous memory. A batch of m block-diagonal matrices has the shape (m, k, k, n).
"""

from typing import Any

import torch
from torch import Tensor


def create_rotation_blocks(parameters: Tensor, size: int) -> Tensor:
    """Create block-diagonal rotations from complex numbers or quaternions, by Eq. 23 of the UniBi paper.

    :param parameters: shape: (m, dim), the unnormalized components.
    :param size: the block size k: 2 for complex numbers, or 4 for quaternions.
    :return: shape: (m, k, k, n).
    """
    components = parameters.unflatten(-1, (size, -1))
    unit = components * (components * components).sum(1, keepdim=True).clamp_min(1e-24).rsqrt()
    if size == 2:
        x, y = unit.unbind(1)
        entries = [x, -y, y, x]
    else:
        p, q, u, v = unit.unbind(1)
        entries = [p, -q, -u, -v, q, p, v, -u, u, -v, p, q, v, u, -q, p]
    return torch.stack(entries, dim=1).unflatten(1, (size, size))


def to_dense(blocks: Tensor) -> Tensor:
    """Convert block-diagonal matrices to dense matrices.

    :param blocks: shape: (m, k, k, n).
    :return: shape: (m, dim, dim).
    """
    return torch.diag_embed(blocks).transpose(2, 3).flatten(1, 2).flatten(2, 3)


def _accumulate_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply blockwise, one outer product at a time. shape: (m, a, b, n), (m, b, c, n) -> (m, a, c, n)."""
    result = left[:, :, :1] * right[:, :1]
    for i in range(1, left.shape[2]):
        result.addcmul_(left[:, :, i : i + 1], right[:, i : i + 1])
    return result


class _MultiplyBlocks(torch.autograd.Function):
    """:func:`_accumulate_product`, with a backward pass that allocates no (m, a, b, c, n) intermediate."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _accumulate_product(left, right)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        left, right = (x.transpose(1, 2) for x in ctx.saved_tensors)
        return _accumulate_product(gradient, right), _accumulate_product(left, gradient)


def multiply_blocks(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two batches of block-diagonal matrices.

    :param left: shape: (m, k, k, n).
    :param right: shape: (m, k, k, n).
    :return: shape: (m, k, k, n).
    """
    return _MultiplyBlocks.apply(left, right)


def apply_blocks(vectors: Tensor, blocks: Tensor, index: Tensor) -> Tensor:
    """Compute ``vectors[i] @ to_dense(blocks)[index[i]]`` for each i.

    :param vectors: shape: (num_vectors, dim).
    :param blocks: shape: (m, k, k, n).
    :param index: shape: (num_vectors,), the matrix of each vector.
    :return: shape: (num_vectors, dim).
    """
    selected = blocks.contiguous().flatten(1).index_select(0, index).unflatten(1, blocks.shape[1:])
    return _MultiplyBlocks.apply(vectors.unflatten(1, (1, blocks.shape[1], -1)), selected).flatten(1)
