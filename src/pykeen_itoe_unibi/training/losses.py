"""The cross-entropy and the logistic loss, in a form in which triples with the same query share one row of scores.

Both equal ``reduce(scores of all entities) - score of the true tail``. The row reduction is logsumexp for the
cross-entropy, and the sum of softplus for the logistic loss. A query's head, true tails and hard negatives are scored
exactly. The remainder comes from a tile of scores of shared candidates, which is overwritten with its gradient.
Each tile's gradient is thus computed while the tile is still in the cache.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from pykeen.losses import BCEWithLogitsLoss, CrossEntropyLoss, Loss, SoftplusLoss
from torch import Tensor
from torch.nn.functional import pad, softplus

from ..geometry.links import Link
from ..scoring import Candidates, Queries
from ..utils import compute_inner_products
from .batches import MASK_VALUE, Batch

#: The target number of scores per tile. A tile has at least 2 · dim rows, up to ``_MAX_TILE_SIZE`` scores, since
#: reading the candidate vectors would otherwise dominate.
_CPU_TILE_SIZE, _GPU_TILE_SIZE, _MAX_TILE_SIZE = 2**20, 2**27, 2**26
type RowLoss = CrossEntropy | Logistic


class CrossEntropy:
    """The softmax cross-entropy."""

    #: Tiles contain scores multiplied by this factor. exp2 is four times as fast as exp on some CPUs.
    scale = math.log2(math.e)

    def compute_positive_terms(self, scores: Tensor) -> Tensor:
        """Compute the term that each true tail subtracts from its row. shape: (num_triples,) -> (num_triples,)."""
        return scores

    def reduce_exact_scores(self, scores: Tensor) -> Tensor:
        """Reduce the exact scores of each row. shape: (num_queries, num_slots) -> (num_queries,)."""
        return scores.logsumexp(1)

    def reduce_tile_(self, tile: Tensor, log_weights: Tensor | None, exact: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Reduce each row of a tile, and overwrite the tile with the gradient up to a factor per row.

        :param tile: shape: (num_rows, num_candidates), the scores multiplied by :attr:`scale`.
        :param log_weights: shape: (num_candidates,), the log importance weights of sampled candidates.
        :param exact: shape: (num_rows,), the result of :meth:`reduce_exact_scores`.
        :return: the reduced rows, the row factors, and the derivative with respect to ``exact``, each of shape
            (num_rows,). ``factors[:, None] * tile`` is the derivative with respect to the scores.
        """
        if log_weights is not None:
            tile.add_((log_weights * self.scale).to(tile.dtype))
        maxima = tile.amax(1, keepdim=True)
        tile.sub_(maxima).clamp_min_(-60).exp2_()  # the clamp avoids slow subnormal numbers
        maxima = maxima.squeeze(1).to(exact.dtype) / self.scale
        totals = torch.logaddexp(maxima + tile.sum(1).to(exact.dtype).log(), exact)
        return totals, (maxima - totals).exp(), (exact - totals).exp()


@dataclass
class Logistic:
    """The logistic loss (binary cross-entropy). Its methods and their shapes are those of :class:`CrossEntropy`."""

    #: The weight of positive triples.
    pos_weight: float = 1.0
    scale = 1.0

    def compute_positive_terms(self, scores: Tensor) -> Tensor:
        return scores if self.pos_weight == 1 else scores - (self.pos_weight - 1) * softplus(-scores)

    def reduce_exact_scores(self, scores: Tensor) -> Tensor:
        return softplus(scores).sum(1)

    def reduce_tile_(self, tile: Tensor, log_weights: Tensor | None, exact: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        terms = softplus(tile.clamp_min_(-60))
        tile.sigmoid_()
        if log_weights is not None:
            weights = log_weights.exp().to(tile.dtype)
            terms.mul_(weights)
            tile.mul_(weights)
        ones = torch.ones_like(exact)
        return terms.sum(1) + exact, ones, ones


def create_row_loss(loss: Loss) -> RowLoss:
    """Convert a PyKEEN loss.

    :param loss: the model's loss.
    :return: the equivalent row loss.
    :raises ValueError: if the loss is not supported.
    """
    if isinstance(loss, CrossEntropyLoss):
        return CrossEntropy()
    if isinstance(loss, BCEWithLogitsLoss | SoftplusLoss):
        pos_weight = getattr(loss, "pos_weight", None)
        return Logistic(1.0 if pos_weight is None else float(pos_weight))
    raise ValueError(f"OneVsAll does not support {type(loss).__name__}: use loss='CrossEntropy' or loss='Softplus'.")


class _AttachGradients(torch.autograd.Function):
    """Connects a scalar to the autograd graph, given its precomputed gradient with the shape of each input."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *(gradient.to(upstream.dtype).mul_(upstream) for gradient in gradients)


class TiledLoss:
    """The weighted loss of one batch, as a differentiable scalar.

    :param loss: the row loss.
    :param batch: the batch.
    :param tail_scores: shape: (num_triples,), the scores of ``batch.tails``.
    :param self_scores: shape: (num_queries,), the score of each query's head as its tail.
    """

    def __init__(self, loss: RowLoss, batch: Batch, tail_scores: Tensor, self_scores: Tensor) -> None:
        self.loss, self.batch, self.tail_scores, num_slots = loss, batch, tail_scores, batch.slot_offsets.shape[1]
        scores = (batch.slot_offsets + pad(self_scores.unsqueeze(1), (num_slots - 1, 0))).flatten()
        scores = scores.index_add(0, batch.slots.add(batch.rows, alpha=num_slots), tail_scores)
        #: shape: (num_queries,). The row reduction of the exact scores.
        self.exact = loss.reduce_exact_scores(scores.view(-1, num_slots))

    def from_scores(self, scores: Tensor) -> Tensor:
        """Compute the loss from a materialized score matrix.

        :param scores: shape: (num_queries, num_candidates).
        :return: shape: ().
        """
        with torch.no_grad():
            tile = scores * self.loss.scale
            value, factors, exact_gradient = self._reduce_tile_(tile, slice(None))
        return self._finalize_loss(value, [tile.mul_(factors.unsqueeze(1)), exact_gradient], [scores, self.exact])

    def from_products(self, queries: Queries, candidates: Candidates, link: Link | None, dtype: torch.dtype) -> Tensor:
        """Compute the loss from encoded queries and candidates, without materializing the score matrix.

        :param queries: with vectors of shape (num_queries, dim).
        :param candidates: with vectors of shape (num_candidates, dim).
        :param link: the interaction's link function.
        :param dtype: the dtype of the matrix products.
        :return: shape: ().
        """
        inputs: dict[str, Any] = {"exact": self.exact, "queries": queries.vectors, "candidates": candidates.vectors}
        inputs |= {"scale": queries.scale, "query_offset": queries.offset, "candidate_offset": candidates.offset}
        with torch.no_grad():
            if _needs_alignment(queries.vectors, dtype) and candidates.offset is None:
                queries, candidates, self.batch = _align(queries, candidates, self.batch, dtype)
            value, gradients = self._reduce_tiles(queries, candidates, link, dtype)
        unpadded = [gradient[tuple(map(slice, inputs[name].shape))] for name, gradient in gradients.items()]
        return self._finalize_loss(value, unpadded, [inputs[name] for name in gradients])

    def _finalize_loss(self, value: Tensor, gradients: list[Tensor], inputs: list[Tensor]) -> Tensor:
        """Attach each input's gradient to the reduced rows, shape: (), and subtract the true tails. shape: ()."""
        total = _AttachGradients.apply(value, gradients, *inputs)
        return total - (self.batch.weights * self.loss.compute_positive_terms(self.tail_scores)).sum()

    def _reduce_tile_(self, tile: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Mask a tile, call ``loss.reduce_tile_``, and apply the query weights.

        :param tile: shape: (num_rows, num_candidates).
        :return: the weighted sum, shape: (), and the row factors and the gradient of ``exact``, shape: (num_rows,).
        """
        tile.scatter_add_(1, self.batch.mask_columns[rows], self.batch.mask_values[rows].to(tile.dtype))
        totals, factors, exact_gradient = self.loss.reduce_tile_(tile, self.batch.log_weights, self.exact[rows])
        weights = self.batch.query_weights[rows]
        return (weights * totals).sum(), weights * factors, weights * exact_gradient

    def _reduce_tiles(self, queries: Queries, candidates: Candidates, link: Link | None, dtype: torch.dtype) -> tuple:
        """Return the weighted sum, shape: (), and by name its gradient with the shape of each input."""
        scale, right = self.loss.scale, candidates.vectors.to(dtype)
        num_queries, (num_columns, dim) = len(self.exact), right.shape
        tile_size = _CPU_TILE_SIZE if right.is_cpu else _GPU_TILE_SIZE
        num_rows = max(tile_size // num_columns, min(2 * dim, _MAX_TILE_SIZE // num_columns), 1)
        num_rows = -(-num_queries // -(-num_queries // num_rows))  # balances the tile sizes
        value = self.exact.new_zeros(())
        row_chunks: dict[str, list[Tensor]] = {}
        sums: dict[str, Tensor] = {}
        for start in range(0, num_queries, num_rows):
            rows = slice(start, start + num_rows)
            left, link_derivative = queries.vectors[rows], None
            if queries.scale is None:
                tile = compute_inner_products((left * scale).to(dtype), right)
            else:
                unscaled = compute_inner_products(left.to(dtype), right)
                if link is not None:
                    unscaled, link_derivative = link(unscaled)
                tile = unscaled * (scale * queries.scale[rows, None])
            if queries.offset is not None:
                tile.add_(queries.offset[rows, None], alpha=scale)
            if candidates.offset is not None:
                tile.add_(candidates.offset, alpha=scale)

            total, factors, exact_gradient = self._reduce_tile_(tile, rows)
            value += total
            row_gradients, column_gradients = {"exact": exact_gradient}, {}
            if queries.offset is not None:
                row_gradients["query_offset"] = factors * tile.sum(1)
            if candidates.offset is not None:
                column_gradients["candidate_offset"] = factors @ tile
            if queries.scale is not None:
                row_gradients["scale"] = factors * unscaled.mul_(tile).sum(1)
                factors = factors * queries.scale[rows]
            if link_derivative is not None:
                tile.mul_(link_derivative)
            # The row factors are applied to the (num_rows, dim) matrices, which saves a pass over the tile.
            row_gradients["queries"] = compute_inner_products(tile, right.T) * factors[:, None]
            column_gradients["candidates"] = _multiply_transposed(tile, (left * factors[:, None]).to(dtype))
            for name, gradient in row_gradients.items():
                row_chunks.setdefault(name, []).append(gradient)
            for name, gradient in column_gradients.items():
                sums[name] = sums[name].to(value.dtype).add_(gradient) if name in sums else gradient
        return value, sums | {name: torch.cat(x) if len(x) > 1 else x[0] for name, x in row_chunks.items()}


def _needs_alignment(vectors: Tensor, dtype: torch.dtype) -> bool:
    """Return whether to pad vectors of shape (num_queries, dim): tensor cores need multiples of 8 in bfloat16."""
    return vectors.is_cuda and dtype == torch.bfloat16


def _align(queries: Queries, candidates: Candidates, batch: Batch, dtype: torch.dtype) -> tuple:
    """Return the three arguments with dim and num_candidates padded to multiples of 8. Padded candidates are masked."""
    num_columns, dim = candidates.vectors.shape
    right = candidates.vectors.new_zeros(num_columns + -num_columns % 8, dim + -dim % 8, dtype=dtype)
    right[:num_columns, :dim] = candidates.vectors
    queries = replace(queries, vectors=pad(queries.vectors, (0, -dim % 8)))
    if len(right) > num_columns:
        padded_columns = torch.arange(num_columns, len(right), device=right.device).expand(len(batch.heads), -1)
        batch = batch._replace(
            mask_columns=torch.cat([batch.mask_columns, padded_columns], dim=1),
            mask_values=pad(batch.mask_values, (0, -num_columns % 8), value=MASK_VALUE),
            log_weights=None if batch.log_weights is None else pad(batch.log_weights, (0, -num_columns % 8)),
        )
    return queries, Candidates(right), batch


def _multiply_transposed(tile: Tensor, vectors: Tensor) -> Tensor:
    """Compute ``tile.T @ vectors``. shape: (num_rows, num_candidates), (num_rows, dim) -> (num_candidates, dim).

    In float32, oneDNN would copy a transposed left operand, so the product is transposed instead.
    """
    return compute_inner_products(vectors.T, tile.T).T if tile.dtype == torch.float32 else tile.T @ vectors
