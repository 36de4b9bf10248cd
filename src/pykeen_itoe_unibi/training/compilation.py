"""Compilation of a step's forward and backward pass with TorchInductor."""

import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
lazy from torch._inductor import compile as compile_graph  # takes seconds to import
lazy from torch.fx.experimental.proxy_tensor import make_fx

from ..utils import compute_inner_products
from .batches import Batch
from .step import Step, StepOutput

#: :func:`compute_inner_products` as a custom operator, which the compiler treats as opaque.
_operator = torch.library.custom_op("itoe_unibi::compute_inner_products", compute_inner_products, mutates_args=())
_operator.register_fake(lambda left, right: left.new_empty(len(left), len(right)))


def has_cpu_compiler() -> bool:
    """Return whether the C++ compiler that TorchInductor would use is installed."""
    return any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]))


def compile_step(step: Step, batch: Batch) -> Callable[[], StepOutput]:
    """Compile ``step.compute_output(batch)``.

    The forward and backward pass are traced once, eagerly, into a single FX graph. It includes the custom gradients,
    and needs no second trace by ``torch.compile``.

    :param step: the eager step.
    :param batch: the static input buffers.
    :return: a function that runs the step on the current contents of the batch's tensors and the model's parameters.
    """
    context = _use_deterministic_algorithms if batch.heads.is_cpu else nullcontext
    inputs = [*step.model.parameters(), *step.model.buffers(), *(x for x in batch if x is not None)]
    with warnings.catch_warnings(action="ignore"):
        # The tracer identifies the inputs wherever the step references them.
        graph = make_fx(lambda *_: step.compute_output(batch))(*inputs)
        # TorchInductor rejects the direct oneDNN call, and its own matrix product is slower.
        for node in graph.graph.nodes:
            if str(node.target).startswith("mkldnn._linear_pointwise"):
                node.target, node.args = torch.ops.itoe_unibi.compute_inner_products.default, node.args[:2]
        graph.recompile()
        inputs = [x.detach() for x in inputs]
        with torch.no_grad(), context():
            # `fallback_random` keeps the eager random numbers, so that the two steps can be compared.
            compiled: Callable[..., StepOutput] = compile_graph(graph, list(inputs), {"fallback_random": True})

    def run_step() -> StepOutput:
        with context():
            return compiled(*inputs)

    return run_step


@contextmanager
def _use_deterministic_algorithms() -> Iterator[None]:
    """Prevent CPU threads from accumulating gradients in a nondeterministic order."""
    mode, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warns)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(mode, warn_only=warns)
