"""Benchmark the package against alternatives: ``python -m experiments.benchmark [SECTION ...]``, on an idle machine.

dicee and TorchKGE are timed if they are installed. The results replace the CPU tables in the docs. With
BENCHMARK_DEVICE=cuda they replace the GPU tables, and a named section is only printed.
"""

import sys
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch

from pykeen_itoe_unibi.utils.kernels import supports_bfloat16

from ..pages import Rows, describe_hardware, format_markdown_table, publish, select_sections
from . import cases, gpu
from .timing import run_in_subprocess

FB15K237, WN18RR = "FB15k237Full", "WN18RRFull"
MANIFOLDS = ("euclidean", "sphere", "poincare", "hyperboloid")
UNIBI, COMPLEX, MURE = (
    ("UniBi", {"embedding_dim": 500}),
    ("ComplEx", {"embedding_dim": 250}),
    ("MuRE", {"embedding_dim": 32}),
)
SUPPORTS_BFLOAT16 = supports_bfloat16(torch.device(cases.DEVICE))


def create_itoe_specification(manifold: str = "hyperboloid", dimension: int = 32) -> tuple[str, dict[str, Any]]:
    return "ItoE", {"embedding_dim": dimension, "manifold": manifold}


def run_case(case: Any, *arguments: Any, **options: Any) -> tuple[Any, float]:
    return run_in_subprocess(partial(case, *arguments, **options))


def format_row(
    workload: str, measurement: tuple[float, float], baseline_name: str, seconds: float, **extra_cells: str
) -> dict[str, Any]:
    """Compare ``measurement``, in seconds and peak GB, with the ``seconds`` of a baseline."""
    times = {
        "Ours (s)": f"{measurement[0]:.2f}",
        "Peak (GB)": f"{measurement[1]:.1f}",
        "Against": baseline_name,
        "Theirs (s)": f"{seconds:.2f}",
    }
    return {"Work": workload, **times, "Speed-up": f"{seconds / measurement[0]:.1f}x", **extra_cells}


@cache
def get_matmul_flops(dtype: torch.dtype) -> float:
    return run_case(cases.measure_matmul_flops, dtype)[0]


def format_utilization(flop_count: float, seconds: float, dtype: torch.dtype) -> dict[str, str]:
    """Format the achieved FLOP/s as a fraction of that of a large matrix product."""
    peak_flops = get_matmul_flops(dtype)
    return {"Share of the product rate": f"{flop_count / seconds / peak_flops:.0%} of {peak_flops / 1e9:.0f} GFLOP/s"}


def benchmark_training() -> Rows:
    pytorch_seconds = run_case(cases.time_pytorch_epoch, FB15K237, 1000)[0]
    flop_count = 6 * 500 * run_case(cases.count_scored_queries, FB15K237, 1000)[0]
    for dtype in ("float32", "bfloat16") if SUPPORTS_BFLOAT16 else ("float32",):
        measurement = run_case(cases.time_epoch, FB15K237, *UNIBI, "OneVsAll", (1000,), precision=dtype)
        workload = f"UniBi 500, FB15k-237, exact, {dtype}"
        utilization = format_utilization(flop_count * 14541, measurement[0], getattr(torch, dtype))
        yield format_row(workload, measurement, "plain PyTorch", pytorch_seconds, **utilization)
    complex_seconds = run_case(cases.time_epoch, FB15K237, *COMPLEX, "LCWA", (256, 1024))[0]
    yield format_row(workload, measurement, "PyKEEN ComplEx, LCWA", complex_seconds)
    if find_spec("dicee"):
        yield format_row(workload, measurement, "dicee ComplEx", run_case(cases.time_dicee_epoch, FB15K237, 1000)[0])

    measurement = run_case(cases.time_epoch, FB15K237, *UNIBI, "OneVsAll", (2000,), num_candidates=2000)
    workload = "UniBi 500, FB15k-237, 2,000 candidates"
    utilization = format_utilization(flop_count * 2000, measurement[0], getattr(torch, dtype))
    yield format_row(workload, measurement, "plain PyTorch, exact", pytorch_seconds, **utilization)
    pytorch_seconds = run_case(cases.time_pytorch_epoch, FB15K237, 2000, 2000)[0]
    yield format_row(workload, measurement, "plain PyTorch, 2,000 candidates", pytorch_seconds)

    negatives = {"negative_sampler_kwargs": {"num_negs_per_pos": 500}}
    slcwa_seconds = run_case(cases.time_epoch, WN18RR, *MURE, "sLCWA", (64, 256), **negatives)[0]
    lcwa_seconds = run_case(cases.time_epoch, WN18RR, *MURE, "LCWA", (4, 32))[0]
    for manifold in MANIFOLDS:
        model, workload = create_itoe_specification(manifold), f"ItôE 32 {manifold}, WN18RR, 500 candidates"
        measurement = run_case(cases.time_epoch, WN18RR, *model, "OneVsAll", (4000,), num_candidates=500)
        yield format_row(workload, measurement, "PyKEEN MuRE, 500 negatives", slcwa_seconds)
    flop_count = 6 * 33 * 40943 * run_case(cases.count_scored_queries, WN18RR, 1000)[0]
    for manifold in MANIFOLDS:
        model, workload = create_itoe_specification(manifold), f"ItôE 32 {manifold}, WN18RR, exact"
        measurement = run_case(cases.time_epoch, WN18RR, *model, "OneVsAll", (1000,))
        utilization = format_utilization(flop_count, measurement[0], torch.float32)
        yield format_row(workload, measurement, "PyKEEN MuRE, LCWA", lcwa_seconds, **utilization)


def benchmark_ranking() -> Rows:
    measurement, workload = run_case(cases.time_ranking, FB15K237, *UNIBI), "UniBi 500, FB15k-237 test split"
    yield format_row(workload, measurement, "PyKEEN ComplEx", run_case(cases.time_ranking, FB15K237, *COMPLEX, 2048)[0])
    if find_spec("torchkge"):
        yield format_row(workload, measurement, "TorchKGE ComplEx", run_case(cases.time_torchkge_ranking, FB15K237)[0])
    mure_seconds = run_case(cases.time_ranking, WN18RR, *MURE, 256)[0]
    measurement = run_case(cases.time_ranking, WN18RR, *create_itoe_specification())
    yield format_row("ItôE 32, WN18RR test split", measurement, "PyKEEN MuRE", mure_seconds)
    for model in (UNIBI, create_itoe_specification()):
        times, memory = run_case(cases.time_predict_command, FB15K237, *model)
        workload = f"`predict`, 100,000 queries, {model[0]}, less {times['startup']:.1f} s of start-up"
        yield format_row(workload, (times["total"] - times["startup"], memory), "bare `torch.mm`", times["matmul"])


def benchmark_pykeen_components() -> Rows:
    """Time this package's models with PyKEEN's training loops, evaluator and prediction functions."""
    for graph, model, baseline_model, count in (
        (FB15K237, UNIBI, COMPLEX, 1024),
        (WN18RR, create_itoe_specification(), MURE, 256),
    ):
        workloads = {
            "sLCWA epoch": (cases.time_epoch, "sLCWA", (256,)),
            "LCWA epoch": (cases.time_epoch, "LCWA", (256 if graph == FB15K237 else 32,)),
            "evaluator, no inverse triples": (cases.time_ranking, count, False),
            "20 tail predictions": (cases.time_predictions, "tail"),
            "20 head predictions": (cases.time_predictions, "head"),
        }
        for workload, (case, *arguments) in workloads.items():
            measurement, baseline = (run_case(case, graph, *x, *arguments) for x in (model, baseline_model))
            yield format_row(f"{model[0]}, PyKEEN's {workload}", measurement, baseline_model[0], baseline[0])
    for graph, name in (("Kinships", "UniBi"), ("UMLS", "ItoE")):
        measurement = run_case(cases.time_hpo_trial, graph, name, training_loop="OneVsAll", evaluator="FastRankBased")
        baseline = run_case(cases.time_hpo_trial, graph, name, training_loop="LCWA", evaluator="RankBased")
        yield format_row(
            f"HPO trial of 20 epochs, {name}, {graph}", measurement, "LCWA and PyKEEN's evaluator", baseline[0]
        )
    yield {"Work": f"Our share of `import pykeen.pipeline`: {cases.measure_import_fraction():.1%}"}


def benchmark_graph_sizes() -> Rows:
    """Time graph sizes and dimensions that the implementation was not tuned for."""
    many_relations, many_entities = (14_541, 272_115, 3000), (145_410, 2_721_150, 237)
    for label, graph, dimensions in (
        ("FB15k-237", FB15K237, [(500, 32), (128, 8), (2000, 128)]),
        ("CoDEx-S", "CoDExSmall", [(500, 32)]),
        ("generated, 3,000 relations", many_relations, [(500, 32)]),
        ("generated, 10x FB15k-237", many_entities, [(500, 32)]),
    ):
        for unibi_dimension, itoe_dimension in dimensions:
            for model, batch_size, candidates in (
                (("UniBi", {"embedding_dim": unibi_dimension}), 2000, 2000),
                (create_itoe_specification(dimension=itoe_dimension), 4000, 500),
            ):
                seconds, memory = run_case(
                    cases.time_epoch, graph, *model, "OneVsAll", (batch_size,), num_candidates=candidates
                )
                name = f"{model[0]} {model[1]['embedding_dim']}, {candidates:,} candidates"
                yield {"Graph": label, "Model": name, "Epoch (s)": f"{seconds:.2f}", "Peak (GB)": f"{memory:.1f}"}


#: The function that measures each CPU table, by marker name.
SECTIONS = {
    "training": benchmark_training,
    "ranking": benchmark_ranking,
    "hosted": benchmark_pykeen_components,
    "shapes": benchmark_graph_sizes,
}

if __name__ == "__main__":
    if cases.DEVICE == "cpu":
        for name, benchmark in select_sections(SECTIONS).items():
            suffix = " without bfloat16" if name == "training" and not SUPPORTS_BFLOAT16 else ""
            publish(name + suffix, benchmark(), describe_hardware("cpu"))
    elif len(sys.argv) > 1:
        for benchmark in select_sections(SECTIONS).values():
            print(format_markdown_table(list(benchmark())))
    else:
        for name, benchmark in gpu.SECTIONS.items():
            publish(name, benchmark(), describe_hardware(cases.DEVICE))
