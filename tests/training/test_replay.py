"""Compilation, and the preconditions and fallbacks of CUDA graph replay on a CPU. test_cuda.py covers real graphs."""

import sys

import pytest
import torch
from oracles import assert_close
from short_runs import CONFIGS, train_briefly
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
lazy from torch._inductor import metrics

from pykeen_itoe_unibi import ItoE
from pykeen_itoe_unibi.training import compilation, replay
from pykeen_itoe_unibi.training.step import Step


class OperationRecorder(TorchDispatchMode):
    """Records each operation with the shapes and dtypes of its tensors, and its scalar arguments."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        signature = tree_map(lambda x: (x.shape, x.dtype) if isinstance(x, Tensor) else x, (args, kwargs))
        self.operations.append((operation, signature))
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("config", CONFIGS)
def test_steps_have_identical_operations_and_no_host_synchronization(config, monkeypatch):
    traces, compute_gradients = [], Step.compute_gradients

    def trace_step(step, batch):
        step.objective.lookup.buffers.clear()
        with OperationRecorder() as recorder:
            loss = compute_gradients(step, batch)
        traces.append(recorder.operations)
        return loss

    monkeypatch.setattr(Step, "compute_gradients", trace_step)
    train_briefly(config)
    assert len(traces) == 12 and all(trace == traces[0] for trace in traces)
    sync_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    for operation, (args, _) in traces[0]:
        is_lookup = operation is torch.ops.aten.index.Tensor and all(x[1] == torch.long for x in args[1])
        assert is_lookup or not sync_tags & set(operation.tags), operation


@pytest.fixture
def replays(monkeypatch):
    """Replace CUDA graph replay by a call of the captured function, and record each call."""
    calls = []

    def capture(function, _):
        function()
        return lambda: calls.append(function) or function()

    monkeypatch.setattr(replay, "_can_capture", lambda _: True)
    monkeypatch.setattr(replay, "capture_cuda_graph", capture)
    return calls


@pytest.mark.parametrize("config", CONFIGS)
def test_verification_and_capture_do_not_change_the_weights(config, replays, caplog):
    overrides = {"lr_scheduler": "ExponentialLR", "lr_scheduler_kwargs": {"gamma": 0.5}}
    assert_close(train_briefly(config, **overrides), train_briefly(config, replay=False, **overrides), 1e-5)
    # Each epoch verifies the gradients once, and the first update runs eagerly to create Adam's state.
    assert len(replays) == 12 + 2 + 11 and "Disabling" not in caplog.text


def capture_wrong_gradient(function, _):
    def run_step():
        output = function()
        return output and [*output[:-1], 2 * output[-1]]

    return run_step


def capture_noop_optimizer(function, _):
    return function if function() else lambda: None


def capture_with_error(function, _):
    function()
    raise RuntimeError("cannot be captured")


@pytest.mark.parametrize("capture", [capture_wrong_gradient, capture_noop_optimizer, capture_with_error])
def test_failed_or_incorrect_capture_falls_back_to_eager(capture, replays, monkeypatch, caplog):
    monkeypatch.setattr(replay, "capture_cuda_graph", capture)
    assert_close(train_briefly("sampled UniBi"), train_briefly("sampled UniBi", replay=False), 1e-6)
    assert caplog.text.count("Disabling replay") == 1


def test_traced_step_reads_later_batches_and_weights(monkeypatch, caplog):
    """The traced graph is interpreted, which checks the trace of a step with noise and sampling in isolation."""
    graphs = []
    monkeypatch.setattr("pykeen_itoe_unibi.utils.kernels._ONEDNN_MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(compilation, "compile_graph", lambda graph, *_: graphs.append(graph) or graph)
    assert_close(train_briefly("paper ItoE", compile=True), train_briefly("paper ItoE"), 1e-6)
    assert "mkldnn" not in graphs[0].code  # TorchInductor rejects this operator
    assert len(graphs) == 1 and "Disabling" not in caplog.text


@pytest.mark.skipif(not compilation.has_cpu_compiler(), reason="needs a C++ compiler")
def test_inductor_compiled_step_matches_eager_on_the_cpu(monkeypatch, caplog):
    calls, compile_step, initialize = [], replay.compile_step, ItoE.__init__

    def compile_and_count(step, batch):
        run_step = compile_step(step, batch)
        return lambda: calls.append(1) or run_step()

    def initialize_with_unused_parameter(model, **kwargs):  # its gradient is None, also in the compiled output
        initialize(model, **kwargs)
        model.unused = torch.nn.Parameter(torch.ones(1))

    monkeypatch.setattr(ItoE, "__init__", initialize_with_unused_parameter)
    expected = train_briefly("matrix ItoE", compile=False)
    monkeypatch.setattr(replay, "compile_step", compile_and_count)
    monkeypatch.setattr(replay, "_MIN_CPU_STEPS", 2)
    metrics.reset()
    actual = train_briefly("matrix ItoE")
    assert metrics.generated_kernel_count > 0 and "Disabling" not in caplog.text  # a cache hit also counts its kernels
    assert len(calls) == 12 + 1  # the first step also runs once for verification
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize(
    ("config", "min_steps", "compiler", "compiles"),
    [
        ("matrix ItoE", 2, sys.executable, True),
        ("matrix ItoE", 8000, sys.executable, False),
        ("matrix ItoE", 2, "no such compiler", False),
        ("paper ItoE", 2, sys.executable, False),
        ("exact UniBi", 2, sys.executable, False),
    ],
)
def test_cpu_compiles_by_default_only_if_amortized(config, min_steps, compiler, compiles, monkeypatch):
    calls = []
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(replay, "_MIN_CPU_STEPS", min_steps)
    monkeypatch.setattr(
        replay, "compile_step", lambda step, batch: calls.append(1) or (lambda: step.compute_output(batch))
    )
    train_briefly(config)
    assert bool(calls) == compiles


def test_missing_compiler_falls_back_to_eager(monkeypatch, caplog):
    def raise_missing_compiler(*_):
        raise OSError("no compiler")

    monkeypatch.setattr(replay, "compile_step", raise_missing_compiler)
    assert_close(train_briefly("paper ItoE", compile=True), train_briefly("paper ItoE"), 0)
    assert "Disabling compilation: no compiler" in caplog.text
