"""The singular values of bilinear relations: relation complexity, and the law of identity."""

from typing import Any

import pandas as pd
import torch
from pykeen.datasets import Dataset, EagerDataset
from pykeen.models import CP, RESCAL, DistMult
from torch import Tensor

from ...data.graphs import load_dataset
from ...data.labelled import clone_factory
from ...geometry.rotations import to_dense
from ...graph import Graph
from ...utils import require_count
from .model import UniBi, imbalance


def relation_spectra(model: UniBi) -> pd.DataFrame:
    """Describe the spectrum of each relation of a UniBi model.

    :return: the columns of :func:`relation_shapes`, the ``imbalance`` Δ and the ``singular_values``, largest first.
    """
    if not isinstance(model, UniBi):
        raise ValueError(f"relation_spectra is for UniBi, not {type(model).__name__}.")
    return model.analyze().table


@torch.no_grad()
def relation_matrix(model: Any, relation: str, graph: Any = None) -> Tensor:
    """Return the matrix R of the score hᵀRt, of shape (dim, dim).

    :param model: UniBi, or PyKEEN's CP, DistMult or RESCAL.
    :param relation: a relation's label.
    :param graph: the training triples factory, which PyKEEN's models need.
    """
    ids = Graph.from_factory(model.graph if graph is None else graph).relations.encode([relation]).to(model.device)
    ids = ids * (1 + model.use_inverse_triples)
    if isinstance(model, UniBi):
        return to_dense(model.interaction.prepare_relations(model.get_relation_rows(ids)))[0]
    if not isinstance(model, CP | DistMult | RESCAL):
        raise ValueError(f"{type(model).__name__} has no real matrix for each relation.")
    values = model.relation_representations[0](indices=ids)[0]
    return values if isinstance(model, RESCAL) else values.flatten().diag()


def add_identity_relations(dataset: Any, count: int = 2) -> Dataset:
    """Add the relations ``identity 1``, ``identity 2``, ..., which connect each entity to itself in training.

    :param dataset: a dataset, its name or a path.
    :param count: the number of relations.
    """
    require_count("count", count)
    dataset = load_dataset(dataset)
    graph, names = Graph.from_factory(dataset.training), [f"identity {i + 1}" for i in range(count)]
    if (graph.relations.find_ids(names) >= 0).any():
        raise ValueError("The dataset already has relations named 'identity 1', 'identity 2', ...")
    loops = [(entity, name, entity) for entity in graph.entities.labels for name in names]
    training = graph.with_triples(loops).create_factory(dataset.training.create_inverse_triples)
    splits = (x and clone_factory(training, x.mapped_triples) for x in (dataset.testing, dataset.validation))
    return EagerDataset(training, *splits)


def identity_error(model: Any, graph: Any = None) -> dict[str, float]:
    """Measure how far a model is from the law of identity, after training on :func:`add_identity_relations`.

    :param graph: the training triples factory, which PyKEEN's models need.
    :return: the mean ``imbalance`` of the first two identity relations, and their ``difference``: ‖R₁ - R₂‖ over their
        mean norm.
    """
    matrices = torch.stack([relation_matrix(model, f"identity {i}", graph) for i in (1, 2)]).cpu()
    difference = (matrices[0] - matrices[1]).norm() / matrices.flatten(1).norm(dim=1).mean()
    return {"imbalance": imbalance(torch.linalg.svdvals(matrices)).mean().item(), "difference": difference.item()}
