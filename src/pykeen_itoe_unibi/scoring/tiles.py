"""Scoring many queries against all candidates on a CPU, in tiles that stay in the cache.

On a large graph, writing and reading complete rows of scores takes twice as long as the matrix product.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..utils import compute_inner_products, compute_paired_products, find_row_top_k
from .filtering import CandidateFilter, Cells
from .interaction import Candidates, FactorizedInteraction, Queries

_MAX_TILE_CANDIDATES, MAX_TILE_QUERIES = 2048, 1024
#: A search stores at most this many group maxima, but processes at least this many queries at a time.
_MAX_GROUP_PRODUCTS, _MIN_SEARCH_QUERIES = 2**23, 256


class TiledScorer:
    """Partitions the allowed candidates into groups of similar offset, and the groups into tiles of equal shape."""

    def __init__(
        self, interaction: FactorizedInteraction, candidates: Candidates, allowed: Tensor | None, group_size: int = 1
    ) -> None:
        """:param allowed: a mask of shape (num_entities,), or None for all entities."""
        self.interaction, self.candidates, count = interaction, candidates, len(candidates.vectors)
        order = torch.arange(count) if candidates.offset is None or group_size == 1 else candidates.offset.argsort()
        order = order if allowed is None else order[allowed[order]]
        num_tiles = -(-len(order) // _MAX_TILE_CANDIDATES)
        self.group_size, self.groups_per_tile = group_size, -(-len(order) // (num_tiles * group_size))
        self.tile_size = self.groups_per_tile * group_size
        positions = torch.arange(len(order) + -len(order) % self.tile_size)
        #: Each entity's position in the flattened groups, or -1, shape: (num_entities,).
        self.positions = torch.full((count,), -1).index_copy_(0, order, positions[: len(order)])
        #: The entities of each group, and which of them pad the last tile, shape: (num_groups, group_size).
        self.groups = order[positions.clamp_max(len(order) - 1)].view(-1, group_size)
        self.is_padding = (positions >= len(order)).view(-1, group_size)

    def score_all(self, queries: Queries, excluded: Cells) -> Iterator[Tensor]:
        """Yield tiles of shape (num_queries, tile_size), which hold each allowed candidate's score once."""
        return self._iter_tiles(lambda candidates: self.interaction.score_all(queries, candidates), excluded)

    def score_answers(self, queries: Queries, rows: Tensor, answers: Tensor) -> Tensor:
        """Score ``answers`` for the queries at ``rows``: (n,), (n,) -> (n,).

        It uses tiles of the same shape as :meth:`score_all`, which round identically, so that equal candidates tie.
        """
        scores = []
        for chunk, chunk_rows in zip(answers.split(self.tile_size), rows.split(self.tile_size), strict=True):
            candidates = self.candidates.take(chunk[torch.arange(self.tile_size) % len(chunk)])
            scores.append(self.interaction.score_all(queries, candidates)[chunk_rows, torch.arange(len(chunk))])
        return torch.cat(scores)

    def _iter_tiles(self, score_tile: Callable[[Candidates], Tensor], excluded: Cells) -> Iterator[Tensor]:
        """Yield masked tiles, whose columns are the first member of each group, then the second, and so on."""
        width, positions = self.groups_per_tile, self.positions[excluded[1]]
        tile_indices, order = (positions // self.tile_size).sort()
        columns = positions % self.group_size * width + positions // self.group_size % width
        sizes = tile_indices.bincount(minlength=len(self.groups) // width).tolist()
        masks = (excluded[0] * self.tile_size + columns)[order].split(sizes)
        for number, (groups, mask) in enumerate(zip(self.groups.split(width), masks, strict=True), 1):
            tile = score_tile(self.candidates.take(groups.T.flatten()))
            tile.view(-1).index_fill_(0, mask, -torch.inf)
            if number == len(masks):
                tile.index_fill_(1, self.is_padding[-width:].T.flatten().nonzero().flatten(), -torch.inf)
            yield tile


class TopKSearch(TiledScorer):
    """Exact top-k search. A group's largest product bounds its scores, so only a few groups are scored in full."""

    def __init__(
        self, interaction: FactorizedInteraction, candidates: Candidates, candidate_filter: CandidateFilter, k: int
    ) -> None:
        count, dim = candidate_filter.count_allowed(len(candidates.vectors)), candidates.vectors.shape[1]
        # Larger groups make selection cheaper and scoring more expensive. Offsets add to the cost of selection.
        size = round((4 if candidates.offset is None else 8) * (count / k / dim) ** (1 / 3))
        super().__init__(interaction, candidates, candidate_filter.allowed, max(min(size, count // (8 * k), 64), 1))
        self.k, self.offsets = k, None if candidates.offset is None else candidates.offset[self.groups]
        self.batch_size = min(max(_MAX_GROUP_PRODUCTS // len(self.groups), _MIN_SEARCH_QUERIES), MAX_TILE_QUERIES)

    def find_top_k(self, queries: Queries, excluded: Cells) -> tuple[Tensor, Tensor]:
        """Return the k highest scores and their entities, each of shape (num_queries, k)."""
        count, signed = len(queries.vectors), queries.vectors * self.interaction.product_sign
        maxima = signed.new_empty(count, len(self.groups))
        tiles = self._iter_tiles(lambda candidates: compute_inner_products(signed, candidates.vectors), excluded)
        for tile, out in zip(tiles, maxima.split(self.groups_per_tile, dim=1), strict=True):
            out.copy_(tile.unflatten(1, (self.group_size, -1)).amax(1))
        selected = self._select_groups(maxima, queries.reshape((count, 1)))

        members, offsets = self.groups[selected].flatten(1), None if self.offsets is None else self.offsets[selected]
        rows = torch.arange(count).unsqueeze(1).expand_as(members).flatten()
        products = compute_paired_products(queries.vectors, self.candidates.vectors, rows, members.flatten())
        terms = queries.reshape((count, 1, 1)), replace(self.candidates, offset=offsets)
        scores = self.interaction.convert_products(products.view(*selected.shape, -1), *terms)
        scores.masked_fill_(self.is_padding[selected], -torch.inf)
        # Reuse the buffer of maxima for each group's slot among the selected ones.
        slots = maxima.fill_(-1).scatter_(1, selected, torch.arange(selected.shape[1]).to(maxima).expand_as(selected))
        rows, positions = excluded[0], self.positions[excluded[1]]
        slots = slots[rows, positions // self.group_size].long()
        hits = (slots >= 0).nonzero().flatten()
        scores[rows[hits], slots[hits], positions[hits] % self.group_size] = -torch.inf
        top_scores, columns = scores.flatten(1).topk(self.k)
        return top_scores, members.gather(1, columns)

    def _select_groups(self, maxima: Tensor, queries: Queries) -> Tensor:
        """Select the groups that may hold each query's top k: (num_queries, num_groups) -> (num_queries, m)."""
        if self.offsets is None:
            return find_row_top_k(maxima, self.k)[1]
        is_empty = maxima == -torch.inf
        products = maxima.mul_(self.interaction.product_sign).masked_fill_(is_empty, 1)
        scores = self.interaction.convert_products(products, queries, replace(self.candidates, offset=None))
        lower_bounds = scores.masked_fill_(is_empty, -torch.inf) + self.offsets[:, 0]
        upper_bounds = scores.add_(self.offsets[:, -1])
        num_selected = int((upper_bounds > find_row_top_k(lower_bounds, self.k)[0][:, -1:]).sum(1).max())
        return find_row_top_k(upper_bounds, max(num_selected, self.k))[1]
