"""Performance-critical tensor operations, dispatched to the fastest kernel for the hardware."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .indexing import compute_paired_products

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
#: Below this number of multiplications, oneDNN's call overhead exceeds its gain.
_ONEDNN_MIN_MULTIPLICATIONS = 2**23


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether the device multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and _HAS_ONEDNN and torch.cpu._is_avx512_bf16_supported()


def compute_inner_products(left: Tensor, right: Tensor) -> Tensor:
    """Compute ``left @ right.T``.

    :param left: shape: (num_left, dim).
    :param right: shape: (num_right, dim).
    :return: shape: (num_left, num_right).
    """
    needs_gradient = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    supports_onednn = _HAS_ONEDNN and torch.backends.mkldnn.enabled and left.is_cpu and left.dtype == torch.float32
    is_large = len(left) >= 16 and left.numel() * len(right) >= _ONEDNN_MIN_MULTIPLICATIONS
    if supports_onednn and is_large and not needs_gradient:
        # torch.mm calls MKL, which reaches half of oneDNN's throughput on AMD processors.
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T


def dot(left: Tensor, right: Tensor) -> Tensor:
    """Compute inner products over the last axis, without materializing the broadcast operands.

    :param left: shape: (..., dim).
    :param right: shape: (..., dim), with leading axes that broadcast with those of ``left``.
    :return: shape: (...).
    """
    if left.shape == right.shape:
        return torch.linalg.vecdot(left, right)
    return torch.einsum("...d,...d->...", left, right)


def grouped_matmul(rows: Tensor, matrices: Tensor, index: Tensor) -> Tensor:
    """Compute ``rows[i] @ matrices[index[i]]`` for each i.

    Rows with the same matrix are packed into padded groups, so a matrix is copied once per group and not once per row.
    No shape depends on the values in ``index``, so a GPU needs no host synchronization.

    :param rows: shape: (num_rows, in_dim).
    :param matrices: shape: (num_matrices, in_dim, out_dim).
    :param index: shape: (num_rows,).
    :return: shape: (num_rows, out_dim).
    """
    num_rows, num_matrices = len(rows), len(matrices)
    if num_matrices == 1:
        return rows @ matrices[0]
    if rows.is_cpu and 0 < num_rows < 12 * num_matrices:
        return _EmbeddingBagMatmul.apply(rows, matrices, index)
    if num_rows < 2 * num_matrices:
        return torch.bmm(rows.unsqueeze(1), matrices.index_select(0, index)).squeeze(1)
    if rows.is_cuda and num_rows * matrices.numel() <= 2**28:  # computing all products launches fewer kernels
        products = (rows @ matrices.transpose(0, 1).flatten(1)).unflatten(1, (num_matrices, -1))
        return products.gather(1, index.view(-1, 1, 1).expand(-1, 1, matrices.shape[2])).squeeze(1)
    group_size = math.isqrt(16 * num_rows // num_matrices)
    num_groups = num_rows // group_size + num_matrices
    padding = -_count_values(index, num_matrices) % group_size
    sorted_index, order = index.sort()
    positions = torch.arange(num_rows, device=index.device) + (padding.cumsum(0) - padding)[sorted_index]
    group_index = index.new_zeros(num_groups).index_copy_(0, positions // group_size, sorted_index)
    positions = torch.empty_like(positions).index_copy_(0, order, positions)
    packed = rows.new_zeros(num_groups * group_size, rows.shape[1]).index_copy_(0, positions, rows)
    products = torch.bmm(packed.view(num_groups, group_size, -1), matrices.index_select(0, group_index))
    return products.flatten(0, 1).index_select(0, positions)


def _count_values(index: Tensor, num_values: int) -> Tensor:
    """Compute ``bincount`` with a static output shape. shape: (num_rows,) -> (num_values,)."""
    return index.new_zeros(num_values).index_add_(0, index, torch.ones_like(index))


class _EmbeddingBagMatmul(torch.autograd.Function):
    """:func:`grouped_matmul` as weighted sums of matrix rows. It copies no matrix, which suits small groups."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, index: Tensor) -> Tensor:
        bags = index.unsqueeze(1) * rows.shape[1] + torch.arange(rows.shape[1])
        table, rows = matrices.detach().flatten(0, 1).contiguous(), rows.detach().contiguous()
        ctx.save_for_backward(rows, table, index, bags)
        return embedding_bag(bags, table, mode="sum", per_sample_weights=rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, table, index, bags = ctx.saved_tensors
        (num_rows, dim), gradient = rows.shape, gradient.contiguous()
        row_indices = torch.arange(num_rows).unsqueeze(1).expand_as(bags).flatten()
        row_gradient = compute_paired_products(gradient, table, row_indices, bags.flatten())
        order, counts = index.argsort(stable=True), _count_values(index, len(table) // dim)
        offsets = torch.arange(dim).unsqueeze(1) * num_rows + counts.cumsum(0) - counts
        weights = rows.index_select(0, order).T.flatten()
        sums = embedding_bag(order.repeat(dim), gradient, offsets.flatten(), mode="sum", per_sample_weights=weights)
        return row_gradient.view_as(rows), sums.unflatten(0, offsets.shape).transpose(0, 1), None


def find_row_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Compute ``scores.topk(k)`` in two stages: only the k column groups with the largest maxima are searched.

    :param scores: shape: (num_rows, num_columns).
    :param k: the number of scores to select from each row.
    :return: the scores in descending order and their column indices, each of shape (num_rows, min(k, num_columns)).
    """
    num_rows, num_columns = scores.shape
    num_groups = math.isqrt(k * num_columns)
    if num_groups < 4 * k:
        return scores.topk(min(k, num_columns))
    group_size = num_columns // num_groups
    maxima = scores[:, : group_size * num_groups].unflatten(1, (group_size, num_groups)).amax(1)
    offsets = num_groups * torch.arange(group_size, device=scores.device)
    remainder = torch.arange(group_size * num_groups, num_columns, device=scores.device).expand(num_rows, -1)
    columns = torch.cat([(maxima.topk(k, sorted=False).indices.unsqueeze(2) + offsets).flatten(1), remainder], dim=1)
    values, indices = scores.gather(1, columns).topk(k)
    return values, columns.gather(1, indices)


class _Normalize(torch.autograd.Function):
    """:func:`normalize`, with half as many passes over memory as autograd's backward pass."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        inverse_norm = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp_min_(1e-12).reciprocal_()
        unit = vectors * inverse_norm
        ctx.save_for_backward(unit, inverse_norm)
        return unit

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        unit, inverse_norm = ctx.saved_tensors
        buffer = gradient * unit
        return torch.addcmul(gradient, unit, buffer.sum(-1, keepdim=True), value=-1, out=buffer).mul_(inverse_norm)


class _SquaredNorm(torch.autograd.Function):
    """:func:`squared_norm`, with one pass over memory in each direction."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        ctx.save_for_backward(vectors)
        return torch.linalg.vector_norm(vectors, dim=-1).square_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * (2 * gradient).unsqueeze(-1)


def normalize(vectors: Tensor) -> Tensor:
    """Scale vectors to unit L2 norm.

    :param vectors: shape: (..., dim).
    :return: shape: (..., dim).
    """
    return _Normalize.apply(vectors)


def squared_norm(vectors: Tensor) -> Tensor:
    """Compute squared L2 norms.

    :param vectors: shape: (..., dim).
    :return: shape: (...).
    """
    return _SquaredNorm.apply(vectors)


def put_rows(table: Tensor, rows: Tensor, values: Tensor) -> None:
    """Assign ``table[rows] = values`` outside autograd.

    :param table: shape: (num_embeddings, dim).
    :param rows: shape: (num_rows,).
    :param values: shape: (num_rows, dim).
    """
    if table.is_cpu:  # NumPy copies entire rows, whereas PyTorch copies element by element
        table.detach().numpy()[rows.numpy()] = values.numpy()
    else:
        table.index_copy_(0, rows, values)
