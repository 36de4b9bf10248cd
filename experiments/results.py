"""Regenerate the accuracy tables of the docs and the README from the records: ``python -m experiments.results``."""

import json
import statistics
from typing import Any

from .configs import (
    ABLATIONS,
    BEST_OVERRIDES,
    PUBLISHED_METRICS,
    RECORD_DIRECTORY,
    generate_noise_configs,
    generate_shipped_configs,
    generate_unshipped_configs,
    get_ablation_name,
    get_record_path,
)
from .pages import Rows, publish

_GRAPH_NAMES = {"wn18rr": "WN18RR", "fb15k237": "FB15k-237"}


def load_records(name: str) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted(RECORD_DIRECTORY.glob(get_record_path(name, "*").name))]


def _format_metric(value: float) -> str:
    return f"{value:.3f}".removeprefix("0")


def _format_mean(records: list[dict[str, Any]], metric: str = "mrr") -> str:
    values = [x["metrics"][metric] for x in records if metric in x["metrics"]]
    return _format_metric(statistics.mean(values)) if values else ""


def _format_mean_and_std(values: list[float]) -> str:
    return _format_metric(statistics.mean(values)) + (
        f" ± {_format_metric(statistics.stdev(values))}" if len(values) > 1 else ""
    )


def _format_metric_cells(records: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "Seeds": len(records),
        "MRR": _format_mean_and_std([x["metrics"]["mrr"] for x in records]),
        "Without evidence": _format_mean(records, "embedding_mrr"),
        "Hits@1": _format_mean(records, "hits_at_1"),
        "Hits@10": _format_mean(records, "hits_at_10"),
        "Epochs": max(x["epochs"] for x in records),
    }


def _get_device_name(record: dict[str, Any]) -> str:
    """Return a short device name, such as "H100" or "AVX2, 2 threads"."""
    device = record["hardware"].rpartition(", torch")[0]
    return device.partition(" with ")[2] or device.removeprefix("NVIDIA ").split()[0]


def _format_time_cell(records: list[dict[str, Any]]) -> dict[str, str]:
    """Format the time of the fastest seed on each device."""
    min_seconds = {_get_device_name(x): x["seconds"] for x in sorted(records, key=lambda x: -x["seconds"])}
    return {"Time": "; ".join(f"{seconds} s on {device}" for device, seconds in min_seconds.items())}


def _get_best_published_metrics(model: str, graph: str) -> tuple[float, ...]:
    return next(x for key, x in PUBLISHED_METRICS.items() if key[:2] == (model, graph))


def tabulate_headlines() -> Rows:
    configs = dict(generate_shipped_configs())
    for model, graph in BEST_OVERRIDES:
        name = f"{model.lower()}/{graph}"
        dimension = configs[f"{name}_fast"]["pipeline"]["model_kwargs"]["embedding_dim"]
        yield {
            "Model, graph": f"{model.replace('Ito', 'Itô')} {dimension}, {_GRAPH_NAMES[graph]}",
            "Published": _format_metric(_get_best_published_metrics(model, graph)[0]),
        } | {f"`{kind}`": _format_mean(load_records(f"{name}_{kind}")) for kind in ("fast", "best")}


def tabulate_benchmarks() -> Rows:
    for model, graph in BEST_OVERRIDES:
        for name in (f"{model.lower()}/{graph}_{kind}" for kind in ("fast", "best")):
            if records := load_records(name):
                published = " / ".join(map(_format_metric, _get_best_published_metrics(model, graph)))
                yield {
                    "Config": f"`{name}`",
                    "Published": published,
                    **_format_metric_cells(records),
                    **_format_time_cell(records),
                }


def tabulate_papers() -> Rows:
    for name, config in sorted(generate_shipped_configs()):
        if "_paper" in name and "optuna" not in config:
            model, published = config["pipeline"]["model_kwargs"], config.get("results", {}).values()
            row = {"Config": f"`{name}`", "Variant": model.get("manifold") or model["rotation"]}
            row["Published"] = " / ".join(map(_format_metric, published))
            if records := load_records(name):
                paper_protocol_cell = {"MRR by ItôE's protocol": _format_mean(records, "mrr_without_own_entity")}
                yield row | _format_metric_cells(records) | paper_protocol_cell | _format_time_cell(records)
            elif records := load_records(f"short/{name}"):
                steps = records[0]["config"]["training_loop_kwargs"]["max_steps"]
                yield row | {
                    "Seeds": 1,
                    "MRR": f"**not run to its end**; {_format_mean(records)} after {steps:,} steps",
                }
            else:
                yield row | {"Seeds": 0, "MRR": "**not run**"}


def tabulate_studies() -> Rows:
    for name, config in sorted(generate_shipped_configs()):
        if "_paper" in name and "optuna" in config:
            grid = config["optuna"]["sampler_kwargs"]["search_space"]
            trials = sorted((*x["trials"] for x in load_records(name)), key=lambda x: -x["validation_mrr"])
            row = {
                "Study": f"`{name}`",
                "Grid": "; ".join(f"`{key.partition('.')[2]}` {values}" for key, values in grid.items()),
                "Trials run": len(trials),
            }
            cells = [f"{', '.join(str(x[key]) for key in grid)}: {_format_metric(x['validation_mrr'])}" for x in trials]
            yield row | ({"Validation MRR, the chosen trial first": "; ".join(cells)} if trials else {})


def tabulate_noise() -> Rows:
    for name, config in generate_noise_configs():
        if name.endswith("_on") and (records := load_records(name)):
            label = f"{name.removeprefix('noise/').partition('_')[0]}, {config['pipeline']['dataset']}"
            conditions = {"With noise": records, "Without": load_records(f"{name.removesuffix('on')}off")}
            cells = {
                condition: _format_mean_and_std([x["validation_mrr"][-1] for x in runs])
                for condition, runs in conditions.items()
            }
            yield {"Form, graph": label, "Epochs": records[0]["epochs"], "Seeds": len(records)} | cells


def tabulate_recipes() -> Rows:
    for name, config in generate_unshipped_configs():
        if name.startswith("recipe/") and (records := load_records(name)):
            settings = config["pipeline"]
            model = f"{settings['model']} {settings['model_kwargs']['embedding_dim']}"
            model += " with evidence" * settings["model_kwargs"].get("evidence", False)
            yield {
                "Model": model,
                "Graph": settings["dataset"],
                **_format_metric_cells(records),
                **_format_time_cell(records),
            }


def tabulate_ablations() -> Rows:
    for model, dataset, _, variants in ABLATIONS:
        records = {title: load_records(get_ablation_name(model, dataset, title))[0] for title in variants}
        baseline = next(iter(records.values()))
        for title, record in records.items():
            mrr, is_baseline = record["validation_mrr"][-1], record is baseline
            label = f"{model} {record['config']['model_kwargs']['embedding_dim']}, {dataset}, {record['epochs']} epochs"
            difference = "" if is_baseline else f"{mrr - baseline['validation_mrr'][-1]:+z.3f}"
            yield {
                "Run": label * is_baseline,
                "Setting": title,
                "Validation MRR": _format_metric(mrr),
                "Change": difference,
            }


#: The function that generates each table, by marker name.
TABLES = {
    "benchmarks": tabulate_benchmarks,
    "papers": tabulate_papers,
    "studies": tabulate_studies,
    "noise": tabulate_noise,
    "recipes": tabulate_recipes,
    "ablations": tabulate_ablations,
    "headlines": tabulate_headlines,
}

if __name__ == "__main__":
    for name, tabulate in TABLES.items():
        publish(name, tabulate())
