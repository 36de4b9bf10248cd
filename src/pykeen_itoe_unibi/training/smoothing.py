"""Smoothing of entity embeddings over the graph.

A few rounds of neighbourhood averaging provide the structure that sampled training takes many epochs to learn.
"""

from functools import partial

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from ..graph import TripleIndex

#: The number of columns that are averaged at a time, which bounds the memory of the per-query sums.
_COLUMNS_PER_CHUNK = 32
#: The interpolation weight of the average in each round. With the value 1, two entities would swap their embeddings.
_STEP_SIZE = 0.7
#: The rounds for all columns, which encode local structure, and the further rounds for the coarse columns.
_FINE_ROUNDS, _COARSE_ROUNDS = 3, 10
#: The coarse columns' fraction of an embedding's squared norm.
_COARSE_FRACTION = 0.35


def compute_entity_offsets(index: TripleIndex) -> np.ndarray:
    """Compute the CSR offsets of the entities in a triple index.

    :param index: the index, on the CPU.
    :return: shape: (num_entities + 1,), the position of each entity's first key, followed by the number of keys.
    """
    first_keys = np.arange(index.num_entities + 1, dtype=np.int64) * index.num_directions * index.num_entities
    return np.searchsorted(index.keys.numpy(), first_keys)


class Smoother:
    """Averages each entity's embedding with those of its co-answers: the entities that answer the same query.

    :param index: the training triples, on the CPU.
    :param device: the device of the embeddings.
    """

    def __init__(self, index: TripleIndex, device: torch.device | str = "cpu") -> None:
        self.index, self.device, num_entities = index, device, index.num_entities
        sizes = (index.keys // num_entities).unique_consecutive(return_counts=True)[1].numpy()
        answers, sizes = index.keys.numpy()[(sizes > 1).repeat(sizes)] % num_entities, sizes[sizes > 1]
        offsets = np.append(0, sizes.cumsum())
        incidence = csr_array((np.ones(len(answers), np.float32), answers, offsets), (len(sizes), num_entities))
        # A query with many answers is less informative, so it gets a lower weight.
        weights, num_co_answers = incidence.T.tocsr(), (sizes - 1).astype(np.float32)
        weights.data *= (num_co_answers**-0.25)[weights.indices]
        _normalize_rows_(weights).data /= num_co_answers[weights.indices]
        self._sum_answers, self._average_queries = (_create_sparse_matmul(x, device) for x in (incidence, weights))
        # An entity's contribution to its queries' sums is subtracted. One without co-answers is its own average.
        self_weights = np.where(np.diff(weights.indptr), weights.sum(1), -1)
        self._self_weights = torch.from_numpy(self_weights).float()[:, None].to(device)

    def average_co_answers(self, x: Tensor) -> Tensor:
        """Compute the weighted mean of each entity's co-answers. shape: (num_entities, dim) -> (num_entities, dim)."""
        return self._average_queries(self._sum_answers(x)).addcmul_(self._self_weights, x, value=-1)

    def smooth_embeddings_(self, table: Tensor) -> None:
        """Smooth embeddings in place. Their norms are preserved, since a distance model's biases depend on them.

        :param table: shape: (num_entities, dim).
        """
        norms = table.norm(dim=1, keepdim=True)
        self._propagate_(table, num_rounds=2)
        normalize(table, out=table).mul_(norms)

    def _propagate_(self, table: Tensor, num_rounds: int) -> None:
        """Interpolate ``table``, shape: (num_entities, dim), towards the co-answer averages in place."""
        for chunk in table.split(_COLUMNS_PER_CHUNK, dim=1):
            x = chunk.float().contiguous()
            for _ in range(num_rounds):
                x = self.average_co_answers(x).lerp_(x, 1 - _STEP_SIZE)
            chunk.copy_(x)

    def initialize_embeddings_(self, table: Tensor, norm: float) -> None:
        """Smooth random embeddings in place, so that entities that are close in the graph get similar embeddings.

        All columns are averaged over co-answers. A quarter of them, the coarse columns, are then propagated further
        along all edges. They encode an entity's community, while the other columns distinguish entities within it.

        :param table: shape: (num_entities, dim).
        :param norm: the norm of each resulting embedding.
        """
        self._propagate_(table, _FINE_ROUNDS)
        # A rotation block mixes the columns i and i + dim / 2, so both are coarse or both are fine.
        is_coarse = torch.arange(table.shape[1], device=table.device) % max(table.shape[1] // 2, 1) % 4 == 0
        coarse, average_neighbours = table[:, is_coarse].float(), self._create_neighbour_average()
        for _ in range(_COARSE_ROUNDS):
            for chunk in coarse.split(_COLUMNS_PER_CHUNK, dim=1):
                x = chunk.contiguous()
                chunk.lerp_(self.average_co_answers(x).lerp_(average_neighbours(x), 0.5), 0.8)
            normalize(coarse.sub_(coarse.mean(0)), out=coarse)  # prevents a collapse onto the hubs
        table.mul_(~is_coarse).sub_(table.mean(0))
        normalize(table, out=table).mul_(norm * (1 - _COARSE_FRACTION) ** 0.5)
        table[:, is_coarse] = coarse.mul_(norm * _COARSE_FRACTION**0.5).to(table)

    def _create_neighbour_average(self) -> partial[Tensor]:
        """Create the mean over neighbours, weighted by 1 / √degree. shape: (num_entities, dim) -> the same."""
        size, offsets = self.index.num_entities, compute_entity_offsets(self.index)
        columns, weights = self.index.keys.numpy() % size, np.diff(offsets).clip(1).astype(np.float32) ** -0.5
        adjacency = csr_array((weights[columns], columns, offsets), (size, size))
        return _create_sparse_matmul(_normalize_rows_(adjacency), self.device)


def _create_sparse_matmul(matrix: csr_array, device: torch.device | str) -> partial[Tensor]:
    """Create a multithreaded ``matrix @ x`` for a matrix of shape (m, n). shape: (n, dim) -> (m, dim)."""
    dtype = np.int32 if matrix.nnz < 2**31 else np.int64
    arrays = matrix.indices.astype(dtype), matrix.indptr[:-1].astype(dtype), matrix.data
    columns, offsets, weights = (torch.from_numpy(x).to(device) for x in arrays)
    return partial(embedding_bag, columns, offsets=offsets, mode="sum", per_sample_weights=weights)


def _normalize_rows_(matrix: csr_array) -> csr_array:
    """Scale each row of a matrix of shape (m, n) to the sum 1 in place, and return the matrix."""
    matrix.data /= matrix.sum(1).repeat(np.diff(matrix.indptr))
    return matrix
