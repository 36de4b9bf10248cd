"""Saving and loading: one safetensors file with a model's class, settings, weights and inference state."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from class_resolver.utils import get_subclasses
from pykeen.models import model_resolver
from pykeen.utils import NoRandomSeedNecessary

from .graph import Graph
from .migrations.models import migrate_model, migrate_pickle_state
from .models import GraphModel, InferenceState
from .utils import read_tree, resolve_device, write_tree
from .utils.pickles import extract_weights, read_pickle

logger = logging.getLogger(__name__)

MODEL_FILE, _PICKLE_FILE = "model.safetensors", "trained_model.pkl"
_ENTITY_PREFIX = "entity_representations.0."


def _get_model_path(path: str | Path) -> Path:
    return Path(path) if Path(path).suffix == ".safetensors" else Path(path) / MODEL_FILE


def save(model: Any, path: str | Path, overwrite: bool = False) -> None:
    """Store a model atomically. The file contains its graph.

    :param model: one of this package's models, or a ``pipeline`` result with one.
    :param path: a directory, or a file that ends in ``.safetensors``.
    :param overwrite: whether an existing model is replaced.
    """
    model, path = getattr(model, "model", model), _get_model_path(path)
    if not isinstance(model, GraphModel):
        raise ValueError(f"Only this package's models can be stored, not {type(model).__name__}.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; pass overwrite=True to replace it.")
    write_tree(path, "model", _describe_model(type(model), model.__getstate__()))


def _describe_model(cls: type, state: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a model's pickled attributes to the contents of its file."""
    # Training objects are omitted, and a custom entity representation is stored as a plain table of its vectors.
    vectors = {} if state["vectors"] is None else {f"{_ENTITY_PREFIX}_embeddings.weight": state["vectors"]}
    omitted = ("regularizer.", "loss.", "weight_regularizers.", *[_ENTITY_PREFIX] * len(vectors))
    weights = vectors | {name: x for name, x in extract_weights(state).items() if not name.startswith(omitted)}
    description = {"model": cls.__name__, "module": cls.__module__, "settings": state["_settings"], "weights": weights}
    description |= {name: state[name] for name in ("arguments", "predict_with_sigmoid", "state")}
    return description | {"inverse_triples": state["use_inverse_triples"]}


def find_model_file(path: str | Path) -> Path:
    """Return this package's model file at ``path``, or else the one pickle that PyKEEN wrote there."""
    path = Path(path)
    if (file := path if path.suffix == ".pkl" else _get_model_path(path)).is_file():
        return file
    for pattern in ("", "replicate-*/", "replicates/*/", "*/replicates/*/"):
        if len(files := sorted(path.glob(pattern + _PICKLE_FILE))) > 1:
            raise ValueError(f"{path} holds {len(files)} models. Name one's directory, such as {files[-1].parent}.")
        if files:
            return files[0]
    raise FileNotFoundError(f"There is no stored model at {file}.")


def load(path: str | Path, device: str | torch.device | None = "cpu") -> GraphModel:
    """Open a stored model, without executing or importing any code that the file names.

    :param path: a model's file or directory, or a directory from ``save_to_directory`` or ``pykeen experiments run``.
    :param device: None selects a GPU if there is one.
    :return: the model in evaluation mode.
    """
    file, device = find_model_file(path), resolve_device(device)
    try:
        stored = migrate_model(_read_pickled_model(file) if file.suffix == ".pkl" else read_tree(file, "model"))
        state = InferenceState.from_dict(stored["state"], stored["settings"].get("evidence", False))
        model = _create_model(_find_class(stored["model"], stored["module"]), stored, state.graph)
        model.load_state_dict(stored["weights"], assign=True)
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{file} is damaged ({error}).") from error
    model.to(device).eval()
    if stored["state"].get("needs_calibration"):
        logger.info("Fitting probabilities for a model of an earlier format. Store it again to keep them.")
        state = model.fit_state(state)
    model.state = state
    return model


def _read_pickled_model(file: Path) -> dict[str, Any]:
    model = read_pickle(file)
    if "interaction" not in getattr(model, "_modules", ()) or not {"settings", "_settings"} & vars(model).keys():
        raise ValueError(f"{file} holds a {type(model).__name__}; only this package's models can be opened.")
    return _describe_model(type(model), migrate_pickle_state(vars(model)))


def _find_class(name: str, module: str) -> type[GraphModel]:
    """Find a class among those that are registered or already imported. Its module may have moved."""
    classes = [*model_resolver, *get_subclasses(GraphModel, exclude_private=False, exclude_external=False)]
    classes = [cls for cls in classes if cls.__name__ == name and issubclass(cls, GraphModel)]
    moved = [cls for cls in classes if not cls.__module__.startswith(f"{__package__}.")]
    if matches := [cls for cls in classes if cls.__module__ == module] or moved:
        return matches[-1]  # the latest definition, as in a notebook
    raise ValueError(f"The model's class is {module}.{name}: import it first, or register it as an entry point.")


def _create_model(cls: type[GraphModel], stored: Mapping[str, Any], graph: Graph, **kwargs: Any) -> GraphModel:
    kwargs.update(stored["arguments"], stored_settings=stored["settings"], random_seed=NoRandomSeedNecessary)
    factory = graph.create_factory(stored["inverse_triples"])
    with torch.random.fork_rng(devices=[]):  # the caller's random state must not change
        return cls(triples_factory=factory, predict_with_sigmoid=stored["predict_with_sigmoid"], **kwargs)


@torch.no_grad()
def copy_to_graph(model: GraphModel, graph: Graph, **kwargs: Any) -> GraphModel:
    """Copy a model, without a reranker, to a graph that extends its vocabularies. New rows are initialized at random.

    :param kwargs: further constructor arguments, such as the loss.
    """
    description = _describe_model(type(model), model.__getstate__())
    copy = _create_model(type(model), description, graph, **kwargs).to(model.device).eval()
    copy.state, weights = InferenceState(graph), copy.state_dict()
    for name, values in description["weights"].items():
        (weights[name][: len(values)] if values.ndim else weights[name]).copy_(values)
    return copy
