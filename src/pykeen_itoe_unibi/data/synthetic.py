"""Synthetic graphs: the structures of ItôE's Figures 5 to 7, and large random graphs with learnable structure."""

import itertools

import numpy as np
import torch
from pykeen.datasets.base import EagerDataset
from pykeen.triples import CoreTriplesFactory

from ..graph import split_triples
from ..utils import require_choice
from .graphs import deduplicate_triples
from .labelled import clone_factory, map_to_ids
from .table import encode_rows


def _create_path(start: str, length: int) -> list[tuple[str, str]]:
    return list(itertools.pairwise([start, *(f"path {i + 1}" for i in range(length))]))


def _create_tree(root: str, size: int) -> list[tuple[str, str]]:
    return [(f"tree {(i - 1) // 2}" if i > 2 else root, f"tree {i}") for i in range(1, size + 1)]


_LOOP = [(f"loop {i}", f"loop {(i + 1) % 10}") for i in range(10)]
#: The edges of each structure.
STRUCTURES = {
    "loop": _LOOP,
    "path": _create_path("path 0", 10),
    "tree": _create_tree("tree 0", 14),
    "loop-path": _LOOP + _create_path("loop 0", 7),
    "loop-path-tree": _LOOP + _create_path("loop 0", 6) + _create_tree("path 6", 14),
}


def structure(name: str, create_inverse_triples: bool = False) -> EagerDataset:
    """Create a small graph with one relation. Its test triples are its training triples, to measure model capacity.

    :param name: ``loop``, ``path``, ``tree``, ``loop-path`` or ``loop-path-tree``.
    :param create_inverse_triples: whether the training factory creates inverse triples.
    :return: a dataset without a validation split.
    """
    require_choice("structure", name, STRUCTURES)
    factory, (triples,) = map_to_ids([encode_rows(name, enumerate((h, "next", t) for h, t in STRUCTURES[name]))])
    return EagerDataset(clone_factory(factory, triples, create_inverse_triples), clone_factory(factory, triples))


def clustered_graph(entities: int, triples: int, relations: int = 20, seed: int = 0) -> EagerDataset:
    """Generate a graph of clusters of 20 entities. Each relation maps each cluster to one in its block of 16 clusters.

    :param entities: the number of entities.
    :param triples: the number of sampled triples, before duplicates are removed.
    :param relations: the number of relations.
    :param seed: the random seed.
    :return: a dataset with training, test and validation splits, without labels.
    """
    rng, num_clusters = np.random.default_rng(seed), max(entities // 20, 1)
    target_clusters = (np.arange(num_clusters) & ~15) + rng.integers(16, size=(relations, num_clusters))
    heads, relation_ids = rng.integers(entities, size=triples), rng.integers(relations, size=triples)
    tails = target_clusters[relation_ids, heads % num_clusters].clip(max=num_clusters - 1)
    tails += num_clusters * rng.integers(entities // num_clusters, size=triples)
    return _create_dataset(np.column_stack((heads, relation_ids, tails)), entities, relations)


def skewed_graph(entities: int, triples: int, relations: int = 20, seed: int = 0) -> EagerDataset:
    """Generate a graph with four entity types on a ring, and a power-law degree distribution.

    Each relation connects two types within a radius of 4 to 100 entities. For a tenth of the triples, the radius is
    unlimited.

    :param entities: the number of entities.
    :param triples: the number of sampled triples, before duplicates and self-loops are removed.
    :param relations: the number of relations.
    :param seed: the random seed.
    :return: a dataset with training, test and validation splits, without labels.
    """
    rng, ring_size = np.random.default_rng(seed), max(entities // 4, 1)
    relation_types, relation_radii = rng.integers(4, size=(2, relations)), np.geomspace(4, 100, relations).astype(int)
    popularity = (1 + rng.pareto(1.2, 4 * ring_size)).clip(max=ring_size / 10 + 1)
    relation_ids = rng.integers(relations, size=triples)

    def sample_positions(weights: np.ndarray, side: int, low: np.ndarray | int, width: np.ndarray | int) -> np.ndarray:
        """Sample a ring position in [low, low + width) for the head (``side`` 0) or tail (1) of each triple.

        ``weights`` has shape (4 * ring_size,). The other arrays and the result have shape (triples,).
        """
        # Each type's ring is repeated, so that a range can wrap around.
        cumulative = np.append(0, np.tile(weights.reshape(4, ring_size), 2).cumsum())
        start = 2 * ring_size * relation_types[side, relation_ids] + low % ring_size
        samples = rng.uniform(cumulative[start], cumulative[start + np.minimum(width, ring_size)])
        return (np.searchsorted(cumulative, samples, side="right") - 1) % ring_size

    heads = sample_positions(popularity**0.5, 0, 0, ring_size)
    # Without the annotation, mypy takes minutes to resolve NumPy's overloads.
    radii: np.ndarray = np.where(rng.random(triples) < 0.1, ring_size, relation_radii[relation_ids])
    tails = sample_positions(popularity, 1, heads - radii, 2 * radii + 1)
    del radii  # to limit peak memory
    ids = rng.permutation(entities)  # so that IDs do not reveal type or position
    heads, tails = (ids[relation_types[side, relation_ids] * ring_size + x] for side, x in enumerate((heads, tails)))
    return _create_dataset(np.column_stack((heads, relation_ids, tails))[heads != tails], entities, relations)


def _create_dataset(samples: np.ndarray, entities: int, relations: int) -> EagerDataset:
    """Deduplicate and split the sampled ID triples, of shape (num_triples, 3), which are overwritten."""
    (triples,) = deduplicate_triples([torch.from_numpy(samples)], entities, relations)
    return EagerDataset(*(CoreTriplesFactory(x, entities, relations) for x in split_triples(triples, 2, entities)))
