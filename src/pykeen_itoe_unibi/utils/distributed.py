"""Collective operations on ``torch.distributed``. Without a process group, they act as in a group of one worker."""

import atexit
import os
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def init_process_group() -> None:
    """Join the process group that torchrun's environment variables describe, with Gloo for CPUs and NCCL for GPUs.

    GPUs are assigned round-robin by local rank. NCCL rejects workers that share a GPU, so those use only Gloo.
    """
    if get_planned_world_size() > 1 and not _is_initialized():
        if num_gpus := torch.cuda.device_count() * torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % num_gpus)
        has_exclusive_gpu = num_gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_exclusive_gpu else "gloo")
        atexit.register(lambda: dist.destroy_process_group() if _is_initialized() else None)


def get_planned_world_size() -> int:
    """Get the number of workers, also before the process group is initialized."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ and not _is_initialized() else get_world_size()


def get_world_size() -> int:
    """Get the number of workers in the process group."""
    return dist.get_world_size() if _is_initialized() else 1


def get_rank() -> int:
    """Get this worker's rank."""
    return dist.get_rank() if _is_initialized() else 0


def is_main_process() -> bool:
    """Return whether this worker has rank 0. Only that worker writes files and reports progress."""
    return get_rank() == 0


def get_local_range(total: int) -> range:
    """Get this worker's partition of ``range(total)``."""
    return range(*get_partition_bounds(total)[get_rank() : get_rank() + 2])


def get_partition_bounds(total: int) -> list[int]:
    """Get the start of each worker's partition of ``range(total)``, followed by ``total``."""
    return [total * rank // get_world_size() for rank in range(get_world_size() + 1)]


def all_reduce_max(value: float) -> float:
    """Get the maximum of a value over all workers."""
    if get_world_size() > 1:
        dist.all_reduce(buffer := torch.tensor(value, dtype=torch.float64), dist.ReduceOp.MAX)
        return buffer.item()
    return value


def all_reduce_sum(tensors: Sequence[Tensor]) -> None:
    """Sum tensors over all workers in place, with a single collective operation.

    :param tensors: each has any shape, but the same one on every worker.
    """
    if get_world_size() > 1:
        dist.all_reduce(buffer := torch.cat([x.flatten() for x in tensors]))
        _unflatten_into(tensors, buffer)


def _unflatten_into(tensors: Sequence[Tensor], buffer: Tensor) -> None:
    """Copy consecutive segments of ``buffer``, shape: (total number of elements,), into the tensors."""
    for tensor, segment in zip(tensors, buffer.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(segment.view_as(tensor))


def all_to_all(rows: Tensor, send_counts: list[int], receive_counts: list[int], summed: Sequence[Tensor]) -> Tensor:
    """Exchange rows between workers, and all-reduce further tensors in the same messages.

    :param rows: shape: (sum(send_counts), dim), ordered by destination rank.
    :param send_counts: the number of rows to send to each rank.
    :param receive_counts: the number of rows to receive from each rank.
    :param summed: tensors of any shape, which are summed over all workers in place.
    :return: shape: (sum(receive_counts), dim), ordered by source rank.
    """
    local, dim = torch.cat([rows.new_empty(0), *(x.flatten() for x in summed)]), rows.shape[1]
    trailers = [local[:0] if rank == get_rank() else local for rank in range(get_world_size())]
    sizes = [[dim * n + len(x) for n, x in zip(c, trailers, strict=True)] for c in (receive_counts, send_counts)]
    message = torch.cat([x.flatten() for pair in zip(rows.split(send_counts), trailers, strict=True) for x in pair])
    dist.all_to_all_single(received := rows.new_empty(sum(sizes[0])), message, sizes[0], sizes[1])
    parts = [x.tensor_split([dim * n]) for x, n in zip(received.split(sizes[0]), receive_counts, strict=True)]
    # Every worker sums in rank order, so all get the same rounding errors.
    _unflatten_into(summed, reduce(torch.add, (local if i == get_rank() else x for i, (_, x) in enumerate(parts))))
    return torch.cat([x for x, _ in parts]).view(-1, dim)


def broadcast_partitions(partitions: Sequence[Tensor]) -> None:
    """Broadcast ``partitions[rank]``, shape: (partition_size, ...), from each rank in place."""
    for handle in [dist.broadcast(x, rank, async_op=True) for rank, x in enumerate(partitions) if len(x)]:
        handle.wait()  # type: ignore[union-attr]


def broadcast_tensors(tensors: Sequence[Tensor]) -> None:
    """Broadcast tensors of any shape from the main process in place."""
    if get_world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, src=0)


def broadcast_object(value: Any) -> Any:
    """Return the main process's ``value`` on every worker."""
    objects = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(objects, src=0)
    return objects[0]
