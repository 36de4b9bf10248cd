"""Export of embeddings as NumPy arrays, with their labels and geometry in JSON."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..models import GraphModel
from ..utils import write_atomically, write_json

logger = logging.getLogger(__name__)

_RERANKING_NOTE = (
    "These vectors give the shortlist, not the final order, which comes from the reranker. Retrieve about a hundred "
    "candidates, and order them with score_triples."
)


@torch.no_grad()
def entity_vectors(model: GraphModel) -> np.ndarray:
    """Return vectors for an inner-product index, of shape (num_entities, dim)."""
    candidates = model.eval().encode_candidates()
    if candidates.offset is None or model.interaction.link is not None:  # a bias after a link is no inner product
        return candidates.vectors.detach().cpu().numpy()
    return torch.cat([candidates.vectors, candidates.offset.unsqueeze(1)], dim=1).cpu().numpy()


@torch.no_grad()
def query_vectors(model: GraphModel, entities: Any, relations: Any, ask: str = "tail") -> np.ndarray:
    """Return vectors whose inner products with :func:`entity_vectors` rank the answers, of shape (n, dim).

    On a curved manifold they rank by distance alone, without the entities' biases. They include neither the novelty
    bias nor the reranker.

    :param entities: with ``relations``, one label or n labels.
    :param ask: ``"tail"``, or ``"head"`` for a model with inverse triples.
    """
    if ask != "tail" and (ask != "head" or not model.use_inverse_triples):
        raise ValueError('ask is "tail", or "head" for a model that was trained with inverse triples.')
    entities, relations = ([x] if isinstance(x, str) else x for x in (entities, relations))
    relation_ids = model.to_relation_ids(2 * model.graph.relations.encode(relations) + (ask == "head"))
    ids = torch.stack(torch.broadcast_tensors(model.graph.entities.encode(entities), relation_ids), 1).to(model.device)
    queries = model.eval().encode_queries(ids).queries
    if model.interaction.link is not None:
        return (queries.vectors * model.interaction.product_sign).cpu().numpy()
    vectors = queries.vectors if queries.scale is None else queries.vectors * queries.scale.unsqueeze(1)
    has_offset = model.encode_candidates(ids[:1, 0]).offset is not None
    return pad(vectors, (0, int(has_offset)), value=1).cpu().numpy()


@torch.no_grad()
def export(model: GraphModel, output_directory: str | Path, queries: Any = None) -> list[Path]:
    """Write ``embeddings.json`` and the arrays that it lists.

    :param queries: as ``predict`` takes them, to also write a vector for each.
    :return: the paths of the files.
    """
    graph, directory, novelty = model.graph, Path(output_directory), model.get_novelty_bias()
    is_reranking, (terms, descriptions) = model.is_reranking(), model.eval().get_export_terms()
    arrays: dict[str, Tensor | np.ndarray] = {"entity_vectors": entity_vectors(model), **terms}
    is_exact = not (model.interaction.link or novelty or is_reranking or model.has_custom_scores())
    metadata: dict[str, Any] = {
        "model": type(model).__name__,
        "settings": dict(model.settings),
        "inner_product_ranks_as_the_model": is_exact,
        "relation_rows": "2i is relation i, 2i+1 its inverse" if model.use_inverse_triples else "i is relation i",
        **descriptions,
    }
    if is_reranking:
        metadata["evidence"] = _RERANKING_NOTE
        logger.info(_RERANKING_NOTE)
    if novelty is not None:
        arrays["novelty_biases"], arrays["is_new"] = novelty.biases, novelty.is_new
        metadata["score"] += " + novelty_biases[r] * is_new[r, tail]"
    if queries is not None:
        queries = np.asarray(queries, dtype=object)
        if any(relation is None for relation in queries[:, 1]):
            raise ValueError("Query vectors are for queries that ask for a head or a tail.")
        arrays["query_vectors"] = vectors = np.empty((len(queries), arrays["entity_vectors"].shape[1]), np.float32)
        for side, missing_column, given_column in (("head", 0, 2), ("tail", 2, 0)):
            if (rows := np.array([label is None for label in queries[:, missing_column]])).any():
                vectors[rows] = query_vectors(model, queries[rows, given_column], queries[rows, 1], side)
        metadata["queries"] = queries.tolist()
    for name, array in arrays.items():
        with write_atomically(directory / f"{name}.npy") as partial_path, partial_path.open("wb") as file:
            np.save(file, array.detach().cpu().numpy() if isinstance(array, Tensor) else array)
    labels = {"entities": graph.entities.labels.tolist(), "relations": graph.relations.labels.tolist()}
    write_json(directory / "embeddings.json", metadata | {"arrays": list(arrays)} | labels)
    return [directory / "embeddings.json", *(directory / f"{name}.npy" for name in arrays)]
