"""Embedding lookups and their dense or sparse gradients, at a cost proportional to the rows that a batch reads."""

import torch
from pykeen.models import Model
from pykeen.nn import Embedding, Representation
from torch import Tensor

from ..utils import distributed
from .batches import Batch, BatchLoader
from .optimizers import RowAdam
from .sharding import ShardedTables


def is_plain_embedding(table: Representation) -> bool:
    """Return whether a representation returns the rows of its only parameter unchanged."""
    return type(table) is Embedding and not (table.normalizer or table.regularizer or table.dropout or table.is_complex)


class EmbeddingLookup:
    """Gathers embeddings outside autograd, which would allocate a gradient of the full table for every lookup.

    :param model: the model whose parameters receive the gradients.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.sparse_entities, self.sparse_relations = model, False, False
        #: For each parameter, the ids and the gathered rows of each lookup in the current step.
        self.records: dict[Tensor, list[tuple[Tensor, Tensor]]] = {}
        #: Reused dense gradients. The page faults of a new allocation for a large table take a quarter of a step.
        self.buffers: dict[Tensor, Tensor] = {}
        self.shards: ShardedTables | None = None

    def configure_sparse_updates(self, optimizer: torch.optim.Optimizer, loader: BatchLoader, can_shard: bool) -> None:
        """Enable sparse gradients for the tables where they are supported, and requested or faster.

        :param optimizer: the optimizer.
        :param loader: provides the options and the batch size.
        :param can_shard: whether a worker's copy of the entity table may be stale between two steps.
        """
        model, options, batch_size = self.model, loader.options, loader.batch_size
        is_plain = all(map(is_plain_embedding, [*model.entity_representations, *model.relation_representations]))
        needs_dense = any(optimizer.defaults.get(name) for name in ("weight_decay", "amsgrad", "maximize"))
        is_supported = is_plain and isinstance(optimizer, RowAdam) and not needs_dense
        if options.row_updates is False or not is_supported or loader.distribution is None:
            return
        is_cpu, size = model.device.type == "cpu", model.num_entities * model.entity_representations[0].shape[0]
        # Sparse updates have a fixed overhead and are not compiled. For a small table, dense updates are as fast and
        # more accurate, since momentum keeps updating its rare entities.
        is_sparse = model.num_entities >= 16 * (batch_size + loader.num_candidates)
        self.sparse_entities = bool(options.row_updates) or (is_sparse and size >= (2**22 if is_cpu else 2**27))
        self.sparse_relations = is_cpu and model.num_relations > batch_size and not options.relation_prediction
        # Sharding would synchronize a GPU with the host, so GPUs all-reduce the gradients of all rows in the batch.
        tables = list(model.entity_representations.parameters())
        can_shard &= is_cpu and all(x.requires_grad for x in tables)
        if can_shard and self.sparse_entities and distributed.get_world_size() > 1:
            self.shards = ShardedTables(tables)

    def get_local_batch(self, batch: Batch) -> Batch:
        """Select this worker's queries."""
        if self.shards is not None:
            return self.shards.fetch_local_batch(batch)
        world_size = distributed.get_world_size()
        return batch if world_size == 1 else batch.select_queries(slice(distributed.get_rank(), None, world_size))

    def gather_rows(self, tables: torch.nn.ModuleList, ids: Tensor) -> list[Tensor]:
        """Look up embeddings, and record the lookups for :meth:`assign_gradients`.

        :param tables: the entity or relation representations.
        :param ids: shape: (num_ids,).
        :return: for each table, shape: (num_ids, ...).
        """
        return [self._gather_plain_rows(x, ids) if is_plain_embedding(x) else x(indices=ids) for x in tables]

    def _gather_plain_rows(self, table: Embedding, ids: Tensor) -> Tensor:
        """Gather rows as a leaf of the autograd graph. shape: (num_ids,) -> (num_ids, ...)."""
        (weight,) = table.parameters()
        rows = weight.detach().index_select(0, ids)
        if weight.requires_grad and torch.is_grad_enabled():
            self.records.setdefault(weight, []).append((ids, rows.requires_grad_()))
        return rows.view(len(ids), *table.shape)

    def assign_gradients(self, batch: Batch, loss: Tensor) -> None:
        """Move the gradients of the recorded lookups to the parameters, and sum all gradients over the workers.

        :param batch: the global batch.
        :param loss: shape: (), this worker's loss. It is summed over the workers in place.
        """
        sparse_ids: dict[Tensor, Tensor] = {}
        if self.sparse_entities and self.shards is None:
            assert batch.candidates is not None
            ids = torch.cat([batch.heads, batch.tails, batch.candidates])
            ids = ids.unique() if ids.is_cpu else ids.sort().values  # a static shape: duplicates get zero gradients
            sparse_ids |= dict.fromkeys(self.model.entity_representations.parameters(), ids)
        if self.sparse_relations:
            sparse_ids |= dict.fromkeys(self.model.relation_representations.parameters(), batch.directions.unique())
        summed, sharded = [loss], set(self.shards.tables if self.shards else ())
        for weight in self.model.get_grad_params():
            if weight in sparse_ids:
                values = self._accumulate_sparse(weight, sparse_ids[weight])
                weight.grad = _create_sparse_gradient(weight, sparse_ids[weight], values)
                summed.append(weight.grad._values())
            elif weight not in sharded and (gradient := self._accumulate_dense(weight)) is not None:
                summed.append(gradient)
        if self.shards is None:
            return distributed.all_reduce_sum(summed)
        gradients = [self._accumulate_sparse(x, self.shards.active_ids) for x in self.shards.tables]
        ids, gradients = self.shards.reduce_gradients(gradients, summed)
        for weight, values in zip(self.shards.tables, gradients, strict=True):
            weight.grad = _create_sparse_gradient(weight, ids, values)

    def _pop_gradients(self, weight: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return the ids, shape: (num_ids,), and the gradient, shape: (num_ids, dim), of each lookup of ``weight``."""
        return [(ids, rows.grad) for ids, rows in self.records.pop(weight, ()) if rows.grad is not None]

    def _accumulate_sparse(self, weight: Tensor, sorted_ids: Tensor) -> Tensor:
        """Sum the lookups' gradients for the given rows. shape: (num_embeddings, dim), (num_ids,) -> (num_ids, dim)."""
        values = weight.new_zeros(len(sorted_ids), weight.shape[1])
        for ids, gradient in self._pop_gradients(weight):
            values.index_add_(0, torch.searchsorted(sorted_ids, ids), gradient)
        return values

    def _accumulate_dense(self, weight: Tensor) -> Tensor | None:
        """Add the lookups' gradients to ``weight.grad``, and return it. shape: that of ``weight``."""
        gradients = self._pop_gradients(weight)
        # A worker may get no query of a small batch, but must still contribute to the all-reduce of every parameter.
        if weight.grad is None and (gradients or distributed.get_world_size() > 1):
            if weight not in self.buffers:
                self.buffers[weight] = torch.empty_like(weight)
            weight.grad = self.buffers[weight].zero_()
        for ids, gradient in gradients:
            weight.grad.index_add_(0, ids, gradient)  # type: ignore[union-attr]
        return weight.grad


def _create_sparse_gradient(weight: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    """Create a gradient with the shape of ``weight`` from ids, shape: (num_ids,), and values, shape: (num_ids, dim)."""
    # Checking the invariants would synchronize a GPU with the host.
    return torch.sparse_coo_tensor(ids[None], values, weight.shape, check_invariants=False, is_coalesced=ids.is_cpu)
