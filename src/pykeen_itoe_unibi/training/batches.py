"""Fixed-shape batches, in which triples with the same query share one row of scores, and their sampled negatives."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator, default_rng
from torch import Tensor
from torch.nn.functional import pad

from ..graph import Graph, to_triples
from .options import TrainingOptions
from .smoothing import compute_entity_offsets

#: The score of a masked entry.
MASK_VALUE = -1e30
#: Batches are built in chunks of about this many ids, which amortizes the overhead over many steps.
_IDS_PER_CHUNK = 2**19
#: Probabilities are fixed-point integers with this scale, so exact sampling needs no float64 on the device.
_FIXED_POINT_SCALE = 2**30
#: Draws one sample for each of ``num_batches`` batches. Returns the entity ids in ascending order and their log
#: importance weights, each of shape (num_batches, num_candidates).
type CandidateSampler = Callable[[int], tuple[Tensor, Tensor]]
#: Maps triples, shape: (num_triples, 3), to their weights, shape: (num_triples,).
type TripleWeighter = Callable[[Tensor], Tensor]


class Batch(NamedTuple):
    """Tail queries and their true tails. A head query (?, r, t) appears as (t, 2r + 1, ?). Padding has zero weight.

    Each query has ``num_slots`` entities that are scored exactly: its true tails, its hard negatives, and its head.
    """

    #: shape: (num_queries,).
    heads: Tensor
    #: shape: (num_queries,). 2r for the relation r, and 2r + 1 for its inverse.
    directions: Tensor
    #: shape: (num_queries,). The sum of the query's ``weights``.
    query_weights: Tensor
    #: shape: (num_queries, num_slots). Added to the exact scores: the self margin, or ``MASK_VALUE`` for unused slots.
    slot_offsets: Tensor
    #: shape: (num_queries, num_slots). The column of each slot's entity among the candidates.
    mask_columns: Tensor
    #: shape: (num_queries, num_slots). Added to those columns, so that no entity counts twice (accidental hits).
    mask_values: Tensor
    #: shape: (num_triples,). True tails, and hard negatives with zero weight.
    tails: Tensor
    #: shape: (num_triples,). The index of each tail's query.
    rows: Tensor
    #: shape: (num_triples,). The slot of each tail within its query.
    slots: Tensor
    #: shape: (num_triples,). Each triple's weight in a mean over the batch.
    mean_weights: Tensor
    #: shape: (num_triples,). ``mean_weights`` with frequency weighting applied.
    weights: Tensor
    #: shape: (num_candidates,). The sampled entities in ascending order, or ``None`` for all entities.
    candidates: Tensor | None = None
    #: shape: (num_candidates,). Their log importance weights.
    log_weights: Tensor | None = None

    def select_queries(self, queries: Tensor | slice) -> Batch:
        """Select a sub-batch. The losses of the sub-batches of a partition sum to the batch's loss.

        :param queries: shape: (num_selected,), or a slice.
        :return: the selected queries and their triples.
        """
        query_fields, new_rows = [x[queries] for x in self[:6]], torch.full_like(self.heads, -1)
        new_rows[queries] = torch.arange(len(query_fields[0]), device=new_rows.device)
        reindexed = self._replace(rows=new_rows[self.rows])
        selected = (reindexed.rows >= 0).nonzero().flatten()
        return Batch._make([*query_fields, *(x[selected] for x in reindexed[6:11]), *self[11:]])


class CandidateDistribution:
    """Systematic sampling without replacement. The cost of a draw depends on the sample size, not on the graph size.

    :param degrees: shape: (num_entities,).
    :param num_candidates: the sample size.
    :param degree_share: the weight of the degree distribution. The remainder is uniform.
    :param device: the device of the samples.
    """

    def __init__(self, degrees: np.ndarray, num_candidates: int, degree_share: float, device: torch.device) -> None:
        weights = degree_share * degrees / degrees.sum() + max(1 - degree_share, 1e-3) / len(degrees)
        # The inclusion probabilities sum to num_candidates, and are proportional to the weights but capped at 1.
        self.probabilities, is_capped = weights * (num_candidates / weights.sum()), np.zeros(len(weights), dtype=bool)
        while self.probabilities.max() > 1:
            is_capped |= self.probabilities > 1
            scale = (num_candidates - is_capped.sum()) / weights[~is_capped].sum()
            self.probabilities = np.where(is_capped, 1, weights * scale)
        self.log_weights = torch.from_numpy(-np.log(self.probabilities)).float().to(device)
        self.grid = torch.arange(num_candidates, device=device) * _FIXED_POINT_SCALE

    def create_sampler(self, rng: Generator) -> CandidateSampler:
        """Shuffle the entities for one epoch.

        :param rng: the source of the permutation and of each sample's offset.
        :return: a sampler that inverts the cumulative probabilities at a regular grid with a random offset.
        """
        permutation = rng.permutation(len(self.probabilities))
        cumulative = np.rint(np.cumsum(self.probabilities[permutation]) * _FIXED_POINT_SCALE).astype(np.int64)
        cumulative[-1] = len(self.grid) * _FIXED_POINT_SCALE
        order, bounds = (torch.from_numpy(x).to(self.grid.device) for x in (permutation, cumulative))

        def sample_candidates(num_batches: int) -> tuple[Tensor, Tensor]:
            offsets = torch.from_numpy(rng.integers(_FIXED_POINT_SCALE, size=(num_batches, 1))).to(self.grid.device)
            entities = order[torch.searchsorted(bounds, self.grid + offsets, right=True)].sort().values
            return entities, self.log_weights[entities]

        return sample_candidates


@dataclass
class BatchLoader:
    """Iterates over one epoch, which contains every triple once in each direction.

    The triple index is split into groups of triples with the same query. Groups are sorted by size and assigned to the
    batches round-robin, so all batches have the same shape, with less than one group of padding.
    """

    graph: Graph
    #: The number of triples per batch, counting each direction as one triple.
    batch_size: int
    options: TrainingOptions
    device: torch.device
    #: Returns the seed of the next epoch.
    get_seed: Callable[[], list[int]]
    #: Weights the triples, in both the loss and the regularization term.
    triple_weighter: TripleWeighter | None = None

    def __post_init__(self) -> None:
        graph, options, device = self.graph, self.options, self.device
        keys, num_entities = graph.index.keys.numpy(), len(graph.entities)
        if not len(keys):
            raise ValueError("There are no training triples.")
        self.index = graph.index.to(device)
        bounds = _find_group_bounds(keys, num_entities, min(options.tails_per_query, math.ceil(self.batch_size / 32)))
        sizes = np.diff(bounds).astype(np.int16)
        self.num_batches = min(math.ceil(len(keys) / self.batch_size), len(sizes))
        self.max_size, padding = int(sizes.max()), -len(sizes) % self.num_batches
        #: The offsets of the groups of each size, in descending order of size. The empty groups are padding.
        self.starts = [bounds[:-1][sizes == size] for size in range(self.max_size, 0, -1)] + [bounds[:padding]]
        distinct_sizes = np.arange(self.max_size, -1, -1, dtype=np.int16)
        #: shape: (num_queries, num_batches). The size of each group.
        self.sizes = distinct_sizes.repeat([len(x) for x in self.starts]).reshape(-1, self.num_batches)
        self.num_queries = len(self.sizes)
        self.num_candidates = min(options.num_candidates or num_entities, num_entities)
        self.num_hard_negatives = (options.near_candidates or 0) * (self.num_candidates < num_entities)
        slots = np.arange(self.max_size + self.num_hard_negatives)
        layout = np.nonzero((slots < self.sizes[:, :1]) | (slots >= self.max_size))
        self.rows, self.slots = (torch.from_numpy(x.astype(np.int64)).to(device) for x in layout)

        h, r, t = graph.triples.unbind(1)
        self.margins = (options.self_margin * (r[h == t].bincount(minlength=len(graph.relations)) == 0)).to(device)
        offsets = compute_entity_offsets(graph.index)
        degrees, self.entity_offsets = np.diff(offsets), torch.from_numpy(offsets).to(device)
        weights = 1 - options.frequency_weighting + options.frequency_weighting * degrees / degrees.max()
        self.tail_weights = torch.from_numpy(weights / np.average(weights, weights=degrees)).float().to(device)
        arguments = degrees, self.num_candidates, options.degree_share, device
        self.distribution = CandidateDistribution(*arguments) if self.num_candidates < num_entities else None

    def __len__(self) -> int:
        return self.num_batches

    def __iter__(self) -> Iterator[Batch]:
        rng = default_rng(self.get_seed())
        starts = np.concatenate([rng.permutation(x) for x in self.starts]).reshape(self.sizes.shape)
        sampler = None if self.distribution is None else self.distribution.create_sampler(rng)
        chunk_size = max(_IDS_PER_CHUNK // (self.num_queries * self.max_size + self.num_candidates * bool(sampler)), 1)
        for i in range(0, self.num_batches, chunk_size):
            groups = [torch.from_numpy(x[:, i : i + chunk_size].T.copy()).to(self.device) for x in (starts, self.sizes)]
            chunk = self._collate(groups[0].long(), groups[1].long(), sampler, rng)
            yield from itertools.starmap(Batch, zip(*chunk, strict=True))

    def _sample_random_walks(self, entities: Tensor, rng: Generator) -> Tensor:
        """Return the end of a two-step random walk from each entity. shape: (...) -> (...)."""
        for draws in torch.from_numpy(rng.integers(2**62, size=(2, *entities.shape))).to(self.device):
            starts, stops = self.entity_offsets[entities], self.entity_offsets[entities + 1]
            entities = self.index.keys[starts + draws % (stops - starts)] % self.index.num_entities
        return entities

    def _collate(self, starts: Tensor, sizes: Tensor, sampler: CandidateSampler | None, rng: Generator) -> list[Tensor]:
        """Build a chunk of batches.

        :param starts: shape: (num_batches, num_queries), the offset of each group in the index.
        :param sizes: shape: (num_batches, num_queries), the size of each group.
        :return: the fields of :class:`Batch`, each with a leading axis of size num_batches.
        """
        index, slots = self.index, torch.arange(self.max_size, device=self.device)
        is_valid = slots < sizes.unsqueeze(2)
        queries = index.keys[starts] // index.num_entities
        heads, directions = index.split_query_ids(queries)
        tails = index.keys[starts.unsqueeze(2) + slots * is_valid] - (queries * index.num_entities).unsqueeze(2)
        mean_weights = is_valid / sizes.sum(1)[:, None, None]
        if self.triple_weighter is not None:
            triples = to_triples(heads[..., None], directions[..., None], tails)
            mean_weights *= self.triple_weighter(triples.flatten(0, 2)).view_as(tails)
        for _ in range(self.num_hard_negatives):
            negatives = self._sample_random_walks(tails[..., :1], rng)
            is_distinct = (tails != negatives).all(2, keepdim=True) & (negatives != heads[..., None])
            tails, is_valid = torch.cat([tails, negatives], 2), torch.cat([is_valid, is_distinct], 2)
            mean_weights = pad(mean_weights, (0, 1))
        weights = mean_weights * self.tail_weights[tails]

        # The head is always scored. A sample rarely contains it, and a distance model would learn to rank it first.
        is_head_negative = (tails[..., : self.max_size] != heads[..., None]).all(2, keepdim=True)
        entities, is_valid = torch.cat([tails, heads[..., None]], 2), torch.cat([is_valid, is_head_negative], 2)
        offsets = ~is_valid * MASK_VALUE
        offsets[..., -1] += self.margins[directions // 2]
        columns, is_hit, candidate_fields = entities, is_valid, []
        if sampler is not None:
            candidates, log_weights = sampler(len(starts))
            candidate_fields = [candidates, log_weights + math.log(self.options.negative_weight)]
            indices = torch.searchsorted(candidates, entities.flatten(1)).clamp_max_(self.num_candidates - 1)
            columns = indices.view_as(entities)
            is_hit = is_valid & (candidates.gather(1, indices).view_as(entities) == entities)
        query_fields = heads, directions, weights.sum(2), offsets, columns, is_hit * MASK_VALUE
        flat_slots = self.rows * tails.shape[2] + self.slots
        tails, mean_weights, weights = (x.flatten(1)[:, flat_slots] for x in (tails, mean_weights, weights))
        triple_fields = tails, self.rows.expand_as(tails), self.slots.expand_as(tails), mean_weights, weights
        return [*query_fields, *triple_fields, *candidate_fields]


def _find_group_bounds(keys: np.ndarray, num_entities: int, max_size: int) -> np.ndarray:
    """Split sorted keys where the query changes, and at multiples of max_size. shape: (num_keys,) -> (groups + 1,)."""
    bounds, dtype = [], np.int32 if len(keys) < 2**31 else np.int64
    for start in range(0, len(keys), max_size * 2**16):
        queries = keys[start : start + max_size * 2**16] // num_entities
        is_start = np.append(True, queries[1:] != queries[:-1])
        is_start[::max_size] = True
        bounds.append((np.flatnonzero(is_start) + start).astype(dtype))
    return np.concatenate([*bounds, np.array([len(keys)], dtype=dtype)])
