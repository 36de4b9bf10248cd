"""Capture and replay of CUDA graphs."""

import warnings
from collections.abc import Callable, Sequence
from itertools import compress

import torch
from torch import Tensor


def capture_cuda_graph[Result](function: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    """Run a function once as a warm-up, then capture it in a CUDA graph.

    :param function: must launch the same kernels on each call, without a host synchronization.
    :param device: the CUDA device.
    :return: a function that replays the graph. Each replay overwrites and returns the same output tensors.
    """
    graph, stream, mode = torch.cuda.CUDAGraph(), torch.cuda.Stream(device), torch.cuda.get_sync_debug_mode()
    with torch.cuda.device(device), warnings.catch_warnings(action="ignore"):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            function()  # CUDA libraries initialize their workspaces per stream
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            try:
                torch.cuda.set_sync_debug_mode("error")  # a synchronization raises before it invalidates the stream
                result = function()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        # Capturing resets the graph's RNG offset on the capture stream, which races with a replay on a busy GPU.
        torch.cuda.synchronize()

    def replay(_keep_alive: object = function) -> Result:  # the graph reads tensors that only `function` references
        graph.replay()
        return result

    return replay


def copy_tensors(targets: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> None:
    """Copy tensors in place, with one kernel per dtype.

    :param targets: tensors of any shape. ``None`` entries are skipped.
    :param sources: one tensor of the same shape for each target.
    """
    for dtype in {x.dtype for x in targets if x is not None}:
        is_selected = [x is not None and x.dtype == dtype for x in targets]
        torch._foreach_copy_(list(compress(targets, is_selected)), list(compress(sources, is_selected)))  # type: ignore[arg-type]
