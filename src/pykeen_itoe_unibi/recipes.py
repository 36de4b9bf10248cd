"""The arguments of PyKEEN's pipeline for a model and a graph, from the model's preset."""

from dataclasses import replace
from typing import Any

from pykeen.datasets import EagerDataset
from pykeen.evaluation import evaluator_resolver
from pykeen.models import model_resolver
from pykeen.triples import CoreTriplesFactory, TriplesFactory

from .data.graphs import load_dataset
from .data.labelled import clone_factory
from .data.reader import read_triples
from .graph import Graph, GraphStatistics, Vocabulary, create_empty_triples, get_ranking_budget, split_triples
from .integration.evaluator import FastRankBasedEvaluator
from .integration.search import SearchableKwargs
from .integration.stopping import SampledEarlyStopper
from .models import GraphModel
from .models.presets import MAX_MEDIUM_ENTITIES
from .utils import get_memory_limit, resolve_device

#: Above this many training triples, PyKEEN's own preparation of the filter needs more memory than training does.
_MAX_HASHED_TRIPLES = 2_000_000


def get_model_class(model: Any) -> type[GraphModel]:
    """Resolve a name or a class, which must be one of this package's models."""
    try:
        cls = model_resolver.lookup(model)
    except KeyError:
        cls = object
    if not issubclass(cls, GraphModel):
        names = sorted(cls.__name__ for cls in model_resolver if issubclass(cls, GraphModel))
        raise ValueError(f"There are recipes for {' and '.join(map(repr, names))}, not for {model!r}.")
    return cls


def merge_settings(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return ``settings`` updated by ``changes``. Dicts such as ``model_kwargs`` are merged key by key."""
    nested = {key: settings[key] | x for key, x in changes.items() if isinstance(x, dict) and settings.get(key)}
    return settings | changes | nested


def create_settings(model: Any, statistics: GraphStatistics, evidence: bool = False, **changes: Any) -> dict[str, Any]:
    """Return the part of a recipe that a JSON config can hold. A class that is not registered stays a class."""
    cls = get_model_class(model)
    settings: dict[str, Any] = {"model": cls.__name__ if cls in model_resolver else cls, "loss": "CrossEntropy"}
    settings |= {"regularizer": "DURA", "training_loop": "OneVsAll", "evaluator": "FastRankBased"}
    settings |= (preset := cls.preset_class(statistics)).create_settings()
    if evidence:
        settings["model_kwargs"]["evidence"] = True
    frequency = max(merge_settings(settings, changes)["training_kwargs"]["num_epochs"] // 8, 1)
    # Most of the gain comes as the learning rate nears zero, and a small graph's MRR is noisy.
    stopping = {"metric": "mrr", "frequency": frequency, "patience": round(preset.interpolate_size(6, 4))}
    settings |= {"stopper": "early", "stopper_kwargs": stopping | {"relative_delta": 0.0}}
    if statistics.num_entities > MAX_MEDIUM_ENTITIES:
        preset.adapt_to_large_graph(settings)
    preset.adapt_to_workers(settings)
    return merge_settings(settings, changes)


def recipe(
    model: Any,
    dataset: Any = None,
    *,
    training: Any = None,
    validation: Any = None,
    testing: Any = None,
    evidence: bool = False,
    **changes: Any,
) -> dict[str, Any]:
    """Choose hyperparameters from a graph's statistics, with early stopping.

    :param model: ``"UniBi"``, ``"ItoE"``, or a model's class.
    :param dataset: a PyKEEN dataset or its name, or a triples factory, file, directory or DataFrame to split.
    :param training: with ``validation`` and ``testing``, splits in place of ``dataset``. Those that are missing are
        drawn from ``training``.
    :param evidence: whether to fit the reranker, which rescores the best answers with graph features.
    :param changes: other arguments for ``pipeline``. Those that are dicts are merged with the recipe's key by key.
    :return: the keyword arguments for ``pipeline`` or ``hpo_pipeline``.
    """
    cls, dataset = get_model_class(model), _create_dataset(dataset, training, validation, testing)
    statistics = GraphStatistics.from_graph(dataset.training)
    settings = create_settings(cls, statistics, evidence, **changes)
    require_memory(statistics, settings)
    triples, held_out = dataset.training.mapped_triples, getattr(dataset.validation, "mapped_triples", None)
    if held_out is None:
        triples, held_out = split_triples(triples, 1, statistics.num_entities)
    if not len(held_out):
        settings |= {"stopper": None, "stopper_kwargs": None}
    elif len(held_out) > (budget := get_ranking_budget(statistics.num_entities)) and settings["stopper"] == "early":
        settings = merge_settings(settings, {"stopper": SampledEarlyStopper, "stopper_kwargs": {"num_triples": budget}})
    is_large = statistics.num_triples > _MAX_HASHED_TRIPLES
    if is_large and evaluator_resolver.lookup(settings["evaluator"]) is FastRankBasedEvaluator:
        settings = merge_settings({"evaluator_kwargs": {"known_triples": []}}, settings)
    for group, factors in cls.search_factors.items():
        if settings.get(group):  # a value that the caller gave is not searched
            factors = {key: x for key, x in factors.items() if key not in (changes.get(group) or ())}
            settings[group] = SearchableKwargs(settings[group], factors)
    training, metadata = clone_factory(dataset.training, triples, inverse=True), {"name": dataset.get_normalized_name()}
    validation = clone_factory(dataset.training, held_out) if len(held_out) else None
    return {"dataset": EagerDataset(training, dataset.testing, validation, metadata=metadata)} | settings


def _create_dataset(dataset: Any, training: Any, validation: Any, testing: Any) -> Any:
    if (dataset is None) == (training is None) or (training is None and (validation, testing) != (None, None)):
        raise ValueError("Give either a dataset, or training triples with or without validation and testing ones.")
    source = training if dataset is None else dataset
    if validation is testing is None and not isinstance(source, CoreTriplesFactory):
        return load_dataset(source)
    factory, *others = _align_splits([source, testing, validation])
    drawn = split_triples(factory.mapped_triples, sum(x is None for x in others), factory.num_entities)
    return EagerDataset(*(clone_factory(factory, drawn.pop(0)) if x is None else x for x in (None, *others)))


def _align_splits(sources: list[Any]) -> list[Any]:
    """Return triples factories that share their ids. Splits that were loaded separately are aligned by label."""
    factory, *others = (x if x is None or isinstance(x, CoreTriplesFactory) else read_triples(x) for x in sources)
    if not isinstance(factory, CoreTriplesFactory):
        empty = Graph(Vocabulary("entity", 0), Vocabulary("relation", 0), create_empty_triples())
        factory = empty.with_triples(factory).create_factory()
    graph = extended = Graph.from_factory(factory)
    for split in others if isinstance(factory, TriplesFactory) else ():
        if split is not None and (extended.encode_triples(split, allow_unknown=True) < 0).any():
            extended = replace(extended.with_triples(split), triples=graph.triples)  # only its labels
    factory = factory if extended is graph else extended.create_factory()
    return [factory, *(x if x is None else clone_factory(factory, extended.encode_triples(x)) for x in others)]


def require_memory(statistics: GraphStatistics, settings: dict[str, Any]) -> None:
    """Raise an error, before training, if the device cannot hold the model."""
    dim, device = settings["model_kwargs"]["embedding_dim"], resolve_device(settings.get("device"))
    (num_entities, num_relations, num_triples, _), cls = statistics, get_model_class(settings["model"])
    weight_bytes = 4 * (num_entities * (dim + 2) + 2 * num_relations * cls.preset_class.count_relation_parameters(dim))
    # Weights, Adam's two moments and the candidates encoded for validation; the triples, their index and the smoother.
    loop, available = settings["training_loop_kwargs"] or {}, get_memory_limit(device)
    training_bytes = 4 * weight_bytes + (82 if loop.get("smooth_start") or loop.get("smoothing") else 50) * num_triples
    reranker_bytes = 2 * weight_bytes + 250 * num_triples if settings["model_kwargs"].get("evidence") else 0
    if (required := max(training_bytes, reranker_bytes)) > available:
        advice = "Lower the dimension" if training_bytes > available else "Train without evidence"
        raise ValueError(
            f"{cls.__name__} of dimension {dim} needs {required / 1e9:,.1f} GB of memory for {num_entities:,} entities "
            f"and {num_relations:,} relations, but {device} has {available / 1e9:,.1f} GB. {advice}."
        )
