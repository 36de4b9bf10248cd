"""Reproduce the papers' figures: ``python -m experiments.figures [SECTION ...]``.

It writes the images to docs/figures, and replaces the tables in the docs. The sections ``diffusion``, ``complexity``
and ``trajectories`` load the models that record.py saves under runs/. WORDNET_LABELS may name a TSV file with a
display name for each entity of WN18RR.
"""

import logging
import os
from pathlib import Path
from typing import Any

import pandas as pd
from pykeen.pipeline import pipeline
from pykeen.training.callbacks import TrainingCallback

import pykeen_itoe_unibi as api
from pykeen_itoe_unibi.analysis import plots
from pykeen_itoe_unibi.data.graphs import load_dataset
from pykeen_itoe_unibi.geometry.manifolds import MANIFOLDS
from pykeen_itoe_unibi.graph import GraphStatistics
from pykeen_itoe_unibi.models.itoe.preset import ItoEPreset
from pykeen_itoe_unibi.recipes import merge_settings

from .configs import DATASETS
from .pages import DOCS_DIRECTORY, Rows, publish, select_sections
from .record import RUN_DIRECTORY

RUN_OPTIONS = {"random_seed": 0, "use_tqdm": False}
NO_STOPPER = {"stopper": None, "stopper_kwargs": None}
CONSTRAINTS = {
    "UniBi": {},
    "entity constraint alone": {"relation_constraint": False},
    "relation constraint alone": {"entity_constraint": False},
    "neither constraint": {"entity_constraint": False, "relation_constraint": False, "gamma": 1},
}
#: 'dog' in WN18RR.
DOG_SYNSET = "02084071"


def save_figure(figure: Any, name: str) -> None:
    (DOCS_DIRECTORY / "figures").mkdir(exist_ok=True)
    figure.savefig(DOCS_DIRECTORY / "figures" / f"{name}.png", dpi=80)


def load_recorded_model(name: str) -> Any:
    if not (paths := sorted(RUN_DIRECTORY.glob(f"{name}.*"))):
        raise SystemExit(f"No saved model for {name}. Create it with: python -m experiments.record {name}")
    return api.load(paths[0])


def analyze_diffusion() -> Rows:
    for name, dataset in (("recipe/itoe_codexsmall", "CoDExSmall"), ("itoe/fb15k237_fast", "FB15k237Full")):
        model, test = load_recorded_model(name), load_dataset(dataset).testing
        tables = {"Training queries": api.diffusion_table(model), "Test queries": api.diffusion_table(model, test)}
        pairs = [pd.MultiIndex.from_frame(table[["head", "relation"]]) for table in tables.values()]
        tables["Test queries never trained on"] = tables["Test queries"][~pairs[1].isin(pairs[0])]
        yield {"Graph": dataset} | {key: f"{x.width.corr(x.tails, method='spearman'):.2f}" for key, x in tables.items()}
    save_figure(plots.diffusion(tables["Test queries"]), "diffusion")


def analyze_trajectories() -> Rows:
    file, model = os.environ.get("WORDNET_LABELS"), load_recorded_model("itoe/wn18rr_fast")
    display_names = dict(line.split("\t")[:2] for line in Path(file).read_text().splitlines()) if file else {}
    for snap in (True, False):
        paths = api.sample_trajectories(model, DOG_SYNSET, "_hypernym", steps=2, samples=300, snap=snap)
        cells = [
            ", ".join(f"{display_names.get(x, x)} {p:.0%}" for x, p in paths.destinations(i).head(3).items())
            for i in (1, 2)
        ]
        yield {"`snap`": snap, "After one step": cells[0], "After two": cells[1]}
        if snap:
            save_figure(plots.trajectories(paths, display_names), "trajectories")


def analyze_structures() -> Rows:
    real_settings, complex_settings = {"embedding_dim": 4}, {"embedding_dim": 2}
    models = {
        "ItoE": real_settings | {"curvature": 0.5},
        "TransE": real_settings,
        "RotatE": complex_settings,
        "ComplEx": complex_settings | {"regularizer": None},
    }
    models |= {
        "QuatE": {"embedding_dim": 1, "entity_regularizer": None, "relation_regularizer": None},
        "MuRE": real_settings,
    }
    training_settings = {
        "training_loop": "OneVsAll",
        "optimizer_kwargs": {"lr": 0.05},
        "epochs": 600,
        "evaluator": "FastRankBased",
    }
    for name in ("loop-path", "loop-path-tree"):
        dataset, ranks = api.structure(name, create_inverse_triples=True), {}
        for model, settings in models.items():
            trained_model = pipeline(
                dataset=dataset, model=model, model_kwargs=settings, **training_settings, **RUN_OPTIONS
            ).model
            ranks[model] = api.rank_triples(trained_model, dataset.testing, graph=dataset.training).tail_rank
        save_figure(plots.rank_heatmap(pd.DataFrame(ranks).T), name)
        yield {"Structure": name} | {model: f"{(1 / x).mean():.2f}" for model, x in ranks.items()}


def analyze_manifolds() -> Rows:
    figure, (axis,) = plots.create_figure()
    dataset, dimensions = load_dataset("CoDExSmall"), (8, 16, 32, 64)
    for manifold in MANIFOLDS:
        mrr_values = []
        for dimension in dimensions:
            model = {"manifold": manifold, "embedding_dim": dimension, "diffusion": "branching"}
            overrides = merge_settings(
                ItoEPreset(GraphStatistics.from_graph(dataset.training)).create_hyperbolic_settings(),
                {"model_kwargs": model, "training_kwargs": {"num_epochs": 15}},
            )
            mrr_values.append(
                pipeline(**api.recipe("ItoE", dataset, **overrides, **NO_STOPPER), **RUN_OPTIONS).get_metric("mrr")
            )
        axis.plot(list(map(str, dimensions)), mrr_values, marker="o", label=manifold)
        yield {"Manifold": manifold} | {f"d = {d}": f"{x:.3f}" for d, x in zip(dimensions, mrr_values, strict=True)}
    axis.set(xlabel="dimension", ylabel="test MRR on CoDEx-S")
    axis.legend()
    save_figure(figure, "manifolds")


class IdentityErrorCallback(TrainingCallback):
    """Records ``identity_error`` after each epoch."""

    def __init__(self, graph: Any) -> None:
        super().__init__()
        self.graph, self.errors = graph, []

    def post_epoch(self, **_: Any) -> None:
        self.errors.append(api.identity_error(self.model, self.graph))


def analyze_identity() -> Rows:
    figure, axes = plots.create_figure(2)
    overrides = {
        "model_kwargs": {"embedding_dim": 32},
        "optimizer_kwargs": {"lr": 0.02, "weight_decay": 0},
        "regularizer_kwargs": {"weight": 0},
    }
    base = api.recipe("UniBi", api.add_identity_relations("CoDExSmall"), **overrides, **NO_STOPPER)
    base = merge_settings(
        base, {"training_loop_kwargs": {"num_candidates": 256}, "training_kwargs": {"num_epochs": 25}}
    )
    runs = {name: merge_settings(base, {"model_kwargs": x}) for name, x in CONSTRAINTS.items()}
    for name, settings in (("CP", {"embedding_dim": 32, "rank": 1}), ("RESCAL", {"embedding_dim": 32})):
        runs[name] = base | {"model": name, "model_kwargs": settings, "regularizer": None, "regularizer_kwargs": None}
    for name, arguments in runs.items():
        callback = IdentityErrorCallback(base["dataset"].training)
        pipeline(**merge_settings(arguments, {"training_kwargs": {"callbacks": callback}}), **RUN_OPTIONS)
        errors = pd.DataFrame(callback.errors, index=range(1, len(callback.errors) + 1))
        for axis, key in zip(axes, errors, strict=True):
            axis.plot(errors[key], label=name)
        yield {
            "Model": name,
            "Δ": f"{errors.imbalance.iloc[-1]:.2g}",
            "Difference": f"{errors.difference.iloc[-1]:.2g}",
        }
    axes[0].set(xlabel="epoch", ylabel="imbalance Δ", yscale="log")
    axes[1].set(xlabel="epoch", ylabel="difference of the two matrices", yscale="log")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right", fontsize=8)
    save_figure(figure, "identity")


def analyze_constraints() -> Rows:
    figure, (axis,) = plots.create_figure(width=5.5)
    overrides = {
        "regularizer_kwargs": {"weight": 0},
        "optimizer_kwargs": {"weight_decay": 0},
        "training_kwargs": {"num_epochs": 16},
        "training_loop_kwargs": {"num_candidates": 512},
    }
    for name, settings in CONSTRAINTS.items():
        model = {"embedding_dim": 256, "gamma": 10} | settings
        arguments = api.recipe(
            "UniBi", "CoDExSmall", model_kwargs=model, stopper_kwargs={"frequency": 1, "patience": 99}, **overrides
        )
        validation_mrr = pipeline(**arguments, **RUN_OPTIONS).stopper.results
        axis.plot(range(1, len(validation_mrr) + 1), validation_mrr, label=name)
        yield {
            "Model": name,
            "Best validation MRR": f"{max(validation_mrr):.3f}",
            "After the last epoch": f"{validation_mrr[-1]:.3f}",
        }
    axis.set(xlabel="epoch", ylabel="validation MRR without DURA")
    axis.legend()
    save_figure(figure, "constraints")


def analyze_complexity() -> Rows:
    for graph in ("wn18rr", "fb15k237"):
        spectra = api.relation_spectra(load_recorded_model(f"unibi/{graph}_fast"))
        save_figure(plots.complexity(spectra), f"complexity-{graph}")
        correlations = {
            name.title(): f"{spectra.complexity.corr(spectra.imbalance, method=name):.2f}"
            for name in ("spearman", "pearson")
        }
        yield {"Graph": DATASETS[graph], "Relations": len(spectra)} | correlations


#: The function that computes each table and saves its figures, by marker name.
SECTIONS = {
    "diffusion": analyze_diffusion,
    "trajectories": analyze_trajectories,
    "structures": analyze_structures,
    "manifolds": analyze_manifolds,
    "identity": analyze_identity,
    "constraints": analyze_constraints,
    "complexity": analyze_complexity,
}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for name, analyze in select_sections(SECTIONS).items():
        publish(name, analyze())
