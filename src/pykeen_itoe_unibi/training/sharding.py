"""Entity tables that are sharded across workers, which exchange only the rows that a step reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..utils import distributed, put_rows
from .batches import Batch


class _Transfer(NamedTuple):
    """The rows that are sent to, or received from, the other workers."""

    #: shape: (sum(counts),), ordered by rank.
    ids: Tensor
    #: The number of rows for each rank.
    counts: list[int]


def _create_transfer(ids_by_rank: list[np.ndarray]) -> _Transfer:
    """Concatenate the ids, shape: (num_ids,), of all ranks except the local one."""
    remote = [ids[:0] if rank == distributed.get_rank() else ids for rank, ids in enumerate(ids_by_rank)]
    return _Transfer(torch.from_numpy(np.concatenate(remote)), list(map(len, remote)))


def _merge_unique(*arrays: np.ndarray) -> np.ndarray:
    """Return the sorted distinct ids, shape: (num_distinct,). ``unique`` is several times slower than a sort."""
    ids = np.sort(np.concatenate(arrays))
    return ids[np.diff(ids, prepend=-1) > 0]


class ShardedTables:
    """During an epoch, each worker updates one range of entity ids, and fetches the other rows from their owners.

    :param tables: the entity parameters, each of shape (num_entities, dim).
    """

    def __init__(self, tables: Sequence[Tensor]) -> None:
        self.tables = tables
        #: The start of each worker's shard, followed by num_entities. Empty between epochs.
        self._bounds: list[int] = []

    def fetch_local_batch(self, batch: Batch) -> Batch:
        """Select this worker's queries and fetch their rows. Partitioning by head keeps most heads local."""
        world_size, rank, num_entities = distributed.get_world_size(), distributed.get_rank(), len(self.tables[0])
        heads, rows, tails, candidates = map(np.asarray, (batch.heads, batch.rows, batch.tails, batch.candidates))
        splits = np.sort(heads)[distributed.get_partition_bounds(len(heads))[1:-1]]
        self._bounds = self._bounds or [0, *splits.tolist(), num_entities]
        # A key encodes a pair of the reading rank and an entity id.
        readers, bases = np.searchsorted(splits, heads, "right"), np.arange(world_size)[:, None] * num_entities
        keys = _merge_unique(bases[readers, 0] + heads, bases[readers[rows], 0] + tails, (bases + candidates).ravel())
        # One array for each pair of a reader and an owner, ordered by reader.
        ids = np.split(keys % num_entities, np.searchsorted(keys, (bases + self._bounds[1:]).ravel())[:-1])
        fetched, served = ids[rank * world_size : (rank + 1) * world_size], ids[rank::world_size]
        #: shape: (num_active,). The sorted ids of the rows that get a gradient on this worker.
        self.active_ids = torch.from_numpy(np.hstack([*fetched[:rank], _merge_unique(*served), *fetched[rank + 1 :]]))
        received, sent = self._transfers = _create_transfer(fetched), _create_transfer(served)
        for table, values in zip(self.tables, _exchange_rows(self.tables, sent, received), strict=True):
            put_rows(table, received.ids, values)
        return batch.select_queries(torch.from_numpy(np.flatnonzero(readers == rank)))

    def reduce_gradients(self, gradients: Sequence[Tensor], summed: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Send the gradients of remote rows to their owners.

        :param gradients: for each table, shape: (num_active, dim), the local gradient of the ``active_ids``.
        :param summed: tensors of any shape, which are summed over the workers in the same messages.
        :return: the active ids in this worker's shard, shape: (num_local,), and for each table their total gradient,
            shape: (num_local, dim).
        """
        sent, received = (_Transfer(torch.searchsorted(self.active_ids, ids), n) for ids, n in self._transfers)
        for gradient, values in zip(gradients, _exchange_rows(gradients, sent, received, summed), strict=True):
            gradient.index_add_(0, received.ids, values)
        local = slice(*np.searchsorted(self.active_ids, self._bounds[distributed.get_rank() :][:2]))
        return self.active_ids[local], [gradient[local] for gradient in gradients]

    def all_gather(self, optimizer: torch.optim.Optimizer) -> None:
        """Replicate all weights and Adam moments on every worker after an epoch, for validation and checkpoints."""
        for table in self.tables:
            for tensor in (table.detach(), optimizer.state[table]["exp_avg"], optimizer.state[table]["exp_avg_sq"]):
                distributed.broadcast_partitions(tensor.tensor_split(self._bounds[1:-1]))
        self._bounds = []


def _exchange_rows(tables: Sequence[Tensor], sent: _Transfer, received: _Transfer, summed: Sequence = ()) -> list:
    """Send rows of tables of shape (num_rows, dim). Returns for each table shape: (len(received.ids), dim)."""
    rows = torch.cat([table.detach().index_select(0, sent.ids) for table in tables], dim=1)
    return distributed.all_to_all(rows, sent.counts, received.counts, summed).split([x.shape[1] for x in tables], dim=1)
