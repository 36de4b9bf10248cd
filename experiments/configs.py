"""Generators of all JSON configs in this directory: ``python -m experiments.configs`` writes them.

A ``fast`` config is the recipe for its dataset. A ``best`` config adds the reranker and a few overrides.
"""

import copy
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docdata import get_docdata
from pykeen.datasets import dataset_resolver

from pykeen_itoe_unibi.graph import GraphStatistics
from pykeen_itoe_unibi.recipes import create_settings, merge_settings

CONFIG_DIRECTORY = Path(__file__).parent
RECORD_DIRECTORY = CONFIG_DIRECTORY / "records"
DATASETS = {"wn18rr": "WN18RRFull", "fb15k237": "FB15k237Full", "yago310dr": "YAGO310DR"}
type Config = dict[str, Any]

#: MRR, Hits@1 and Hits@10. ItôE's paper reports the Euclidean model, and the best of the curved ones.
PUBLISHED_METRICS = {
    ("ItoE", "wn18rr", "poincare"): (0.474, 0.426, 0.574),
    ("ItoE", "wn18rr", "euclidean"): (0.455, 0.404, 0.548),
    ("ItoE", "fb15k237", "sphere"): (0.334, 0.245, 0.511),
    ("ItoE", "fb15k237", "euclidean"): (0.330, 0.242, 0.508),
    ("UniBi", "wn18rr", "O3"): (0.492, 0.452, 0.571),
    ("UniBi", "wn18rr", "O2"): (0.487, 0.46, 0.566),
    ("UniBi", "fb15k237", "O2"): (0.370, 0.274, 0.561),
    ("UniBi", "fb15k237", "O3"): (0.369, 0.274, 0.561),
    ("UniBi", "yago310dr", "O2"): (0.247, 0.179, 0.376),
    ("UniBi", "yago310dr", "O3"): (0.246, 0.180, 0.377),
}
#: The number of epochs and the initial learning rate.
ITOE_SCHEDULES = {"wn18rr": (200, 0.01), "fb15k237": (60, 0.005)}
#: The search grid of each ItôE study.
ITOE_GRIDS: dict[tuple[str, str], dict[str, list[float]]] = {
    ("wn18rr", "poincare"): {"optimizer.weight_decay": [0.05, 0.08]},
    ("wn18rr", "euclidean"): {"optimizer.weight_decay": [0.06, 0.1]},
    ("wn18rr", "sphere"): {"optimizer.weight_decay": [0.05, 0.1], "model.curvature": [0.1]},
    ("wn18rr", "hyperboloid"): {"optimizer.weight_decay": [0.02, 0.05], "model.curvature": [0.5]},
    ("fb15k237", "sphere"): {"optimizer.weight_decay": [0.05, 0.1]},
    ("fb15k237", "euclidean"): {"optimizer.weight_decay": [0.1, 0.2]},
    ("fb15k237", "poincare"): {"optimizer.weight_decay": [0.05, 0.1]},
    ("fb15k237", "hyperboloid"): {"optimizer.weight_decay": [0.03, 0.06]},
}
#: λ, γ and the batch size, from Table 3 of the UniBi paper.
UNIBI_HYPERPARAMETERS = {
    "wn18rr": {"O2": (2, 20, 100), "O3": (2, 15, 100)},
    "fb15k237": {"O2": (2, 25, 1000), "O3": (1.5, 20, 1000)},
    "yago310dr": {"O2": (1.5, 30, 1000), "O3": (1.5, 30, 1000)},
}
NOVELTY_OVERRIDES: Config = {"model_kwargs": {"novelty": 1.5}}
#: The overrides of each ``best`` config, in addition to ``evidence=True``.
BEST_OVERRIDES: dict[tuple[str, str], Config] = {
    ("ItoE", "wn18rr"): NOVELTY_OVERRIDES,
    ("ItoE", "fb15k237"): {
        "training_kwargs": {"num_epochs": 90},
        "training_loop_kwargs": {"num_candidates": 1024},
        "model_kwargs": {"drift_width": 96, "diffusion": "branching", "thorough_evidence": True},
        "regularizer_kwargs": {"weight": 0.08},
    },
    ("UniBi", "wn18rr"): NOVELTY_OVERRIDES,
    ("UniBi", "fb15k237"): {
        "training_kwargs": {"num_epochs": 24},
        "model_kwargs": {"thorough_evidence": True},
        "training_loop_kwargs": {"relation_prediction": 3},
    },
}


def _override_loop(**settings: Any) -> Config:
    return {"training_loop_kwargs": settings}


#: The model, the dataset, the overrides that shorten its recipe, and the additional overrides of each variant.
ABLATIONS: list[tuple[str, str, Config, dict[str, Config]]] = [
    (
        "ItoE",
        "WN18RRFull",
        {"training_kwargs": {"num_epochs": 40}, "model_kwargs": {"diffusion": "branching"}},
        {
            "recipe without noise": {},
            "no linear drift": {"model_kwargs": {"linear_drift": "none"}},
            "logistic loss": {"loss": "Softplus", **_override_loop(negative_weight=0.01)},
            "no weight decay": {"optimizer_kwargs": {"weight_decay": 0}},
            "no self margin": _override_loop(self_margin=0),
            "constant learning rate": _override_loop(lr_decay="none"),
            "with the novelty bias": NOVELTY_OVERRIDES,
        },
    ),
    (
        "UniBi",
        "CoDExSmall",
        {"model_kwargs": {"embedding_dim": 256}},
        {"recipe": {}, "no self margin": _override_loop(self_margin=0), "with the novelty bias": NOVELTY_OVERRIDES},
    ),
    ("UniBi", "Kinships", {}, {"recipe": {}, "no relation prediction": _override_loop(relation_prediction=0)}),
    (
        "UniBi",
        "FB15k237Full",
        {"training_kwargs": {"num_epochs": 3}, **_override_loop(relation_prediction=0, tails_per_query=8)},
        {
            "exact in float32": _override_loop(num_candidates=None, precision="float32"),
            "exact in bfloat16": _override_loop(num_candidates=None, precision="bfloat16"),
            "2000 candidates in bfloat16": _override_loop(precision="bfloat16"),
            "5000 candidates in float32": _override_loop(num_candidates=5000, precision="float32"),
        },
    ),
]


def get_record_path(name: str, seed: int | str) -> Path:
    return RECORD_DIRECTORY / f"{name.replace('/', '-')}.{seed}.json"


def get_graph_statistics(dataset: str) -> GraphStatistics:
    statistics = get_docdata(dataset_resolver.lookup(dataset))["statistics"]
    return GraphStatistics(statistics["entities"], statistics["relations"], statistics["training"])


def create_config(title: str, dataset: str, settings: Config, published: tuple[float, ...] | None = None) -> Config:
    data = {"dataset": dataset, "dataset_kwargs": {"create_inverse_triples": True}}
    config = {"metadata": {"title": title}, "pipeline": data | settings | {"random_seed": 0}}
    if published:
        config["results"] = dict(zip(("mean_reciprocal_rank", "hits_at_1", "hits_at_10"), published, strict=True))
    return config


def create_recipe_config(model: str, dataset: str, title: str, **overrides: Any) -> Config:
    return create_config(
        f"{model} on {dataset}: {title}", dataset, create_settings(model, get_graph_statistics(dataset), **overrides)
    )


def _create_paper_config(model: str, graph: str, variant: str, **settings: Any) -> tuple[str, Config]:
    # The paper's best variant on a dataset has no suffix in its name.
    is_best = variant == next(key[2] for key in PUBLISHED_METRICS if key[:2] == (model, graph))
    shared = {"model": model, "training_loop": "OneVsAll", "evaluator": "FastRankBased"}
    title = f"{model} ({variant}) on {DATASETS[graph]}: the paper's model and loss"
    name = f"{model.lower()}/{graph}_paper" + ("" if is_best else f"_{variant.lower()}")
    return name, create_config(
        title, DATASETS[graph], shared | settings, PUBLISHED_METRICS.get((model, graph, variant))
    )


def _create_stopper_settings(frequency: int, patience: int) -> Config:
    stopper_kwargs = {"metric": "mrr", "frequency": frequency, "patience": patience, "relative_delta": 0.0}
    return {"stopper": "early", "stopper_kwargs": stopper_kwargs}


def generate_unibi_paper_configs() -> Iterator[tuple[str, Config]]:
    for graph, rotations in UNIBI_HYPERPARAMETERS.items():
        for rotation, (weight, gamma, batch_size) in rotations.items():
            yield _create_paper_config(
                "UniBi",
                graph,
                rotation,
                model_kwargs={"embedding_dim": 500, "rotation": rotation, "gamma": gamma, "init_scale": 0.001},
                loss="CrossEntropy",
                regularizer="DURA",
                regularizer_kwargs={"weight": weight},
                optimizer="Adam",
                optimizer_kwargs={"lr": 0.001},
                training_loop_kwargs={"lr_decay": "none"},
                training_kwargs={"num_epochs": 200, "batch_size": batch_size},
                # At a constant learning rate, the gain of dozens of epochs is below the noise in validation MRR.
                **_create_stopper_settings(frequency=5, patience=10 if batch_size == 1000 else 5),
            )


def _create_itoe_paper_config(graph: str, manifold: str, hyperparameters: dict[str, Any]) -> tuple[str, Config]:
    model = {"embedding_dim": 32, "manifold": manifold, "linear_drift": "none", "diffusion": "noise"}
    model |= {"curvature": 1.0, "learn_curvature": manifold != "euclidean", "init_scale": 0.001}
    # 500 uniform negatives of weight 1: negative_weight cancels the loop's importance weights.
    negatives = {
        "num_candidates": 500,
        "degree_share": 0,
        "negative_weight": 500 / get_graph_statistics(DATASETS[graph]).num_entities,
    }
    epochs, learning_rate = ITOE_SCHEDULES[graph]
    settings = {
        "model_kwargs": model | {"drift_width": 150, "diffusion_width": 150},
        "loss": "Softplus",
        "optimizer": "AdamW",
        "optimizer_kwargs": {"lr": learning_rate},
        "training_loop_kwargs": negatives | {"tails_per_query": 1},
        "training_kwargs": {"num_epochs": epochs, "batch_size": 1000},
    }
    for name, value in hyperparameters.items():
        group, key = name.split(".")
        settings[f"{group}_kwargs"][key] = value
    return _create_paper_config("ItoE", graph, manifold, **settings)


def generate_itoe_paper_configs() -> Iterator[tuple[str, Config]]:
    """Yield each study, followed by a config with the hyperparameters of its best recorded trial."""
    for (graph, manifold), grid in ITOE_GRIDS.items():
        default_values = {key: values[0] for key, values in grid.items()}
        name, base_config = _create_itoe_paper_config(graph, manifold, default_values)
        ranges = {key: {"type": "categorical", "choices": values} for key, values in grid.items()}
        search = {"sampler": "grid", "sampler_kwargs": {"search_space": grid, "seed": 0}}
        yield (
            f"{name}_study",
            _create_study_config(base_config, ranges, n_trials=math.prod(map(len, grid.values())), **search),
        )

        file = get_record_path(f"{name}_study", 0)
        trials = json.loads(file.read_text())["trials"] if file.exists() else []
        best_trial = max(trials, key=lambda trial: trial["validation_mrr"], default=default_values)
        _, config = _create_itoe_paper_config(graph, manifold, {key: best_trial[key] for key in grid})
        # The learning rate decays to zero, so the patience is long enough never to stop early.
        config["pipeline"] |= _create_stopper_settings(frequency=ITOE_SCHEDULES[graph][0] // 4, patience=4)
        yield name, config


def _create_study_config(base_config: Config, ranges: dict[str, Config], **search: Any) -> Config:
    """Return a config for ``pykeen experiments optimize``. ``ranges`` has keys such as ``optimizer.lr``."""
    settings = copy.deepcopy(base_config["pipeline"])
    del settings["random_seed"]
    for name, values in ranges.items():
        group, key = name.split(".")
        del settings[f"{group}_kwargs"][key]
        settings.setdefault(f"{group}_kwargs_ranges", {})[key] = values
    return {"metadata": base_config["metadata"], "pipeline": settings, "optuna": {"metric": "mrr", **search}}


def create_recipe_study_config(fast_config: Config) -> Config:
    """Return a hyperparameter search around the values of a ``fast`` config."""
    settings, ranges = fast_config["pipeline"], {}
    scale_key = "gamma" if settings["model"] == "UniBi" else "curvature"
    for group, key in (("optimizer", "lr"), ("regularizer", "weight"), ("model", scale_key)):
        if value := settings[f"{group}_kwargs"][key]:
            ranges[f"{group}.{key}"] = {"type": "float", "low": value / 2, "high": value * 2, "log": True}
    return _create_study_config(fast_config, ranges, n_trials=30)


def generate_noise_configs() -> Iterator[tuple[str, Config]]:
    """Yield pairs of configs that differ only in whether training samples noise."""
    paper_hyperparameters = {"optimizer.weight_decay": 0.08, "training.num_epochs": 50}
    base_configs = {
        "recipe_wn18rr": create_recipe_config("ItoE", "WN18RRFull", "the recipe", training_kwargs={"num_epochs": 40}),
        "recipe_kinships": create_recipe_config("ItoE", "Kinships", "the recipe"),
        "paper_wn18rr": _create_itoe_paper_config("wn18rr", "poincare", paper_hyperparameters)[1],
    }
    for name, config in base_configs.items():
        settings = config["pipeline"] | _create_stopper_settings(frequency=1000, patience=1)
        yield f"noise/{name}_on", config | {"pipeline": settings}
        settings = merge_settings(settings, {"model_kwargs": {"diffusion": "branching"}})
        yield f"noise/{name}_off", config | {"pipeline": settings}


def generate_shipped_configs() -> Iterator[tuple[str, Config]]:
    """Yield the name and content of each JSON file."""
    yield "quickstart", create_recipe_config("UniBi", "UMLS", "the recipe")
    yield from generate_unibi_paper_configs()
    yield from generate_itoe_paper_configs()
    for (model, graph), overrides in BEST_OVERRIDES.items():
        fast_config, name = create_recipe_config(model, DATASETS[graph], "the recipe"), f"{model.lower()}/{graph}"
        yield f"{name}_fast", fast_config
        title = "the recipe with evidence, tuned for this graph"
        yield f"{name}_best", create_recipe_config(model, DATASETS[graph], title, evidence=True, **overrides)
        yield f"{name}_study", create_recipe_study_config(fast_config)


def generate_unshipped_configs() -> Iterator[tuple[str, Config]]:
    """Yield the names and configs of the runs that the docs report, but that have no JSON file."""
    for model in ("UniBi", "ItoE"):
        for dataset in ("CoDExSmall", "UMLS", "Kinships"):
            yield f"recipe/{model}_{dataset}".lower(), create_recipe_config(model, dataset, "the recipe")
    yield (
        "recipe/unibi_codexsmall_evidence",
        create_recipe_config("UniBi", "CoDExSmall", "the recipe with evidence", evidence=True),
    )
    yield from generate_noise_configs()
    for name, config in (*generate_unibi_paper_configs(), *generate_itoe_paper_configs()):
        if "optuna" not in config:  # a smoke test, for configs whose full run takes too long
            steps = 200 if name.startswith("unibi") else 1000
            yield (
                f"short/{name}",
                config | {"pipeline": merge_settings(config["pipeline"], _override_loop(max_steps=steps))},
            )
    for model, dataset, base_overrides, variants in ABLATIONS:
        for title, overrides in variants.items():
            settings = merge_settings(
                merge_settings(base_overrides, overrides), {"stopper_kwargs": {"frequency": 1000}}
            )
            yield get_ablation_name(model, dataset, title), create_recipe_config(model, dataset, title, **settings)


def get_ablation_name(model: str, dataset: str, title: str) -> str:
    return f"ablation/{model}_{dataset}_{title}".lower().replace(" ", "_")


if __name__ == "__main__":
    for name, config in generate_shipped_configs():
        (CONFIG_DIRECTORY / name).parent.mkdir(exist_ok=True)
        (CONFIG_DIRECTORY / f"{name}.json").write_text(json.dumps(config, indent=2) + "\n")
