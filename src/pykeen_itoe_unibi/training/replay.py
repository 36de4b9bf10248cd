"""Steps that are replayed from CUDA graphs, compiled, or both. Each is verified against the eager step."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pykeen.nn import Embedding
from torch import Tensor

from ..utils import capture_cuda_graph, copy_tensors, distributed
from .batches import Batch, BatchLoader
from .compilation import compile_step, has_cpu_compiler
from .losses import CrossEntropy
from .step import Step, StepOutput

logger = logging.getLogger(__name__)

#: The number of steps that amortizes compilation on a GPU and on a CPU, and the minimum time limit for compilation.
_MIN_GPU_STEPS, _MIN_CPU_STEPS, _MIN_SECONDS = 20_000, 8000, 120
#: The loop over tiles is unrolled, so a step with more scores than this takes too long to compile.
_MAX_CPU_SCORES = 2**26
#: The maximum relative error with respect to the eager step. Fused kernels round bfloat16 at different points.
_TOLERANCE = 0.02


def select_step(step: Step, loader: BatchLoader, num_steps: float, has_callbacks: bool) -> Step | StaticStep:
    """Select the fastest supported execution mode for a run.

    :param step: the eager step.
    :param loader: provides the options and the shape of the batches.
    :param num_steps: the number of steps in the run.
    :param has_callbacks: whether a callback or a scheduler could change the operations of a step.
    :return: ``step``, or a captured or compiled equivalent.
    """
    options, reason = loader.options, _find_eager_reason(step, loader)
    captures, compiles = options.replay and _can_capture(loader.device), options.compile
    if compiles is None:
        is_long = num_steps >= (_MIN_GPU_STEPS if captures else _MIN_CPU_STEPS)
        is_long &= (options.max_seconds or math.inf) >= _MIN_SECONDS
        compiles = is_long and (captures or (not reason and _benefits_from_cpu_fusion(step, loader)))
    if captures and step.objective.lookup.sparse_entities:
        compiles = False  # TorchInductor does not support sparse gradients
    if (captures or compiles) and reason:
        logger.info("The steps run eagerly, because of %s.", reason)
    return StaticStep(step, captures, compiles, has_callbacks) if (captures or compiles) and not reason else step


def _benefits_from_cpu_fusion(step: Step, loader: BatchLoader) -> bool:
    """Return whether the step has a link function and a softmax, whose many passes over a tile can be fused."""
    is_fusible = step.model.interaction.link is not None and isinstance(step.objective.loss, CrossEntropy)
    is_small = loader.num_queries * loader.num_candidates <= _MAX_CPU_SCORES
    return loader.device.type == "cpu" and is_fusible and is_small and has_cpu_compiler()


def _can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def _find_eager_reason(step: Step, loader: BatchLoader) -> str | None:
    """Return a feature that makes the operations vary between steps, or keeps Python state between them."""
    objective, model, is_cpu = step.objective, step.model, loader.device.type == "cpu"
    if not objective.is_factorized:
        return "a model other than ItôE or UniBi with inverse triples"
    tables = [*model.entity_representations, *model.relation_representations]
    has_custom_tables = any(type(table) is not Embedding or table.constrainer is not None for table in tables)
    reasons = {
        "representations other than embeddings without a constrainer": has_custom_tables,
        "a regularizer other than DURA or N3": objective.has_other_regularizers,
        "row updates": is_cpu and (objective.lookup.sparse_entities or objective.lookup.sparse_relations),
        "more relations than a batch has queries": is_cpu and model.num_relations > loader.num_queries,
        "sub-batches": step.sub_batch_size < loader.num_queries,
        "several workers": distributed.get_world_size() > 1,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


class StaticStep:
    """A :class:`Step` on static buffers. A mode that fails or differs from the eager step falls back to a slower one.

    :param step: the eager step.
    :param captures: whether to capture the step in CUDA graphs.
    :param compiles: whether to compile the gradient computation.
    :param has_callbacks: whether a callback or a scheduler could change the operations of a step.
    """

    def __init__(self, step: Step, captures: bool, compiles: bool, has_callbacks: bool) -> None:
        self.step, self.captures, self.compiles, self.has_callbacks = step, captures, compiles, has_callbacks
        optimizer, self._device = step.optimizer, step.model.device
        self.captures_update = captures and isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
        self.captures_update &= all(group.get("fused") for group in optimizer.param_groups)
        self._run_gradients: Callable[[], StepOutput] | None = None
        self._run_update: Callable[[], object] | None = None
        self._gradients_verified = self._update_verified = False
        #: The learning rate of each parameter group, as a tensor that the captured update reads and as a float.
        self._lr_tensors = [torch.zeros((), device=self._device) for _ in optimizer.param_groups]
        self._lr_values = [0.0] * len(self._lr_tensors)
        self._fork_rng = partial(torch.random.fork_rng, [self._device] if self._device.type == "cuda" else [])

    def start_epoch(self) -> None:
        """Request a new verification if a callback may have changed the step."""
        if self.has_callbacks:
            self._gradients_verified = self._update_verified = False

    def compute_gradients(self, batch: Batch) -> Tensor:
        """Compute the batch's loss, shape: (), and store the gradients in the parameters."""
        if self._run_gradients is not None:
            copy_tensors(self._batch, batch)
        output = self._run_gradients() if self._run_gradients and self._gradients_verified else self._verify_step(batch)
        if output is None:
            return self.step.compute_gradients(batch)
        loss, *self._gradients = output
        for parameter, gradient in zip(self.step.parameters, self._gradients, strict=True):
            parameter.grad = gradient
        assert loss is not None
        return loss.clone() if self.has_callbacks else loss

    def _verify_step(self, batch: Batch) -> StepOutput | None:
        """Return the output of the fastest mode that matches the eager step, or ``None`` if there is none."""
        while self.captures or self.compiles:
            try:
                with self._fork_rng():
                    expected = self.step.compute_output(batch)
                if self._run_gradients is None:
                    with self._fork_rng():
                        self._run_gradients = self._build_step(batch)
                with self._fork_rng():
                    actual = self._run_gradients()
                _require_close(actual[:1], expected[:1])
                _require_close(actual[1:], expected[1:])
                self._gradients_verified = True
                return self._run_gradients()
            except Exception as error:  # the compiler can raise any exception type
                _log_fallback("compilation" if self.compiles else "replay", error)
                self.captures, self.compiles = self.captures and self.compiles, False
                self._run_gradients = self._run_update = None
        return None

    def _build_step(self, batch: Batch) -> Callable[[], StepOutput]:
        """Copy the batch to static buffers, and compile or capture the gradient computation on them."""
        self._batch = Batch._make(x if x is None else x.clone(memory_format=torch.contiguous_format) for x in batch)
        step = replace(self.step, retries_on_oom=False)
        if self.compiles:
            logger.info("Compiling the step, which takes up to a minute.")
        function = compile_step(step, self._batch) if self.compiles else partial(step.compute_output, self._batch)
        return capture_cuda_graph(function, self._device) if self.captures else function

    def update_parameters(self) -> None:
        """Apply the stored gradients."""
        optimizer = self.step.optimizer
        # The eager update creates the optimizer's state, and handles gradients that a callback has replaced.
        if not (self.captures and self.captures_update) or not all(
            parameter.grad is gradient and (gradient is None or optimizer.state.get(parameter))
            for parameter, gradient in zip(self.step.parameters, self._gradients, strict=True)
        ):
            return self.step.update_parameters()
        for i, group in enumerate(optimizer.param_groups):
            if group["lr"] != self._lr_values[i]:
                self._lr_values[i] = group["lr"]
                self._lr_tensors[i].fill_(group["lr"])
        if self._run_update is None or not self._update_verified:
            self._verify_update()
        else:
            self._run_update()
        if self.has_callbacks:
            self.step.model.post_parameter_update()

    @torch.no_grad()
    def _verify_update(self) -> None:
        """Update the parameters eagerly, and check that the captured update would have changed them equally."""
        optimizer = self.step.optimizer
        backup: list[Tensor] = []
        state = [*self.step.parameters, *(x for values in optimizer.state.values() for x in values.values())]

        def compute_deltas(update: Callable[[], object]) -> list[Tensor]:
            copy_tensors(state, backup)
            update()
            return [new - old for new, old in zip(self.step.parameters, backup, strict=False)]

        try:
            backup, update = [x.clone() for x in state], partial(_step_optimizer, optimizer, self._lr_tensors)
            self._run_update = self._run_update or capture_cuda_graph(update, self._device)
            _require_close(compute_deltas(self._run_update), compute_deltas(optimizer.step))
            self._update_verified = True
        except RuntimeError as error:
            _log_fallback("replay of the optimizer", error)
            self.captures_update, self._run_update = False, None
            copy_tensors(state[: len(backup)], backup)
            self.step.update_parameters()


def _step_optimizer(optimizer: Any, learning_rates: list[Tensor]) -> None:
    """Run a capturable Adam step, with one stream per parameter group, since no single group saturates a GPU.

    The parameter groups are restored afterwards, so checkpoints and schedulers see floats as learning rates.

    :param learning_rates: for each group, shape: ().
    """
    groups, backend = optimizer.param_groups, torch.get_device_module(learning_rates[0].device)
    main_stream, streams = backend.current_stream(), [backend.Stream() for _ in groups]
    try:
        for group, lr, stream in zip(groups, learning_rates, streams, strict=True):
            optimizer.param_groups = [group | {"lr": lr, "capturable": lr.is_cuda}]
            stream.wait_stream(main_stream)
            with backend.stream(stream):
                optimizer.step()
    finally:
        optimizer.param_groups = groups
    for stream in streams:
        main_stream.wait_stream(stream)


def _require_close(actual: Sequence[Tensor | None], expected: Sequence[Tensor | None]) -> None:
    """Raise a ``RuntimeError`` unless the tensors, which pairwise have the same shape, agree within the tolerance."""
    if [x is None for x in actual] != [x is None for x in expected]:
        raise RuntimeError("it computes gradients for other parameters than the eager step")
    values = ([x._values() if x.is_sparse else x for x in output if x is not None] for output in (actual, expected))
    errors, norms = torch.stack([torch.stack([(x - y).norm(), y.norm()]) for x, y in zip(*values, strict=True)]).T
    # A gradient that is analytically zero, such as that of a head bias under the softmax, is only rounding error.
    max_error = float((errors / (norms + 1e-3 * norms.norm() + 1e-30)).max())
    if not max_error <= _TOLERANCE:
        raise RuntimeError(f"it differs from the eager step by {max_error:.0%}")


def _log_fallback(mode: str, error: Exception) -> None:
    logger.warning("Disabling %s: %s", mode, str(error).strip().partition("\n")[0] or type(error).__name__)
