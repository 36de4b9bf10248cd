"""Mapping of labeled triples to IDs, and the base class of datasets whose splits share those IDs."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from pykeen.datasets.base import LazyDataset
from pykeen.triples import CoreTriplesFactory, TriplesFactory

from .table import Table


def map_to_ids(tables: Iterable[Table]) -> tuple[TriplesFactory, list[torch.Tensor]]:
    """Assign entity and relation IDs in label order, over all splits. No triple is dropped.

    :param tables: the triples of each split.
    :return: an empty factory with the label mappings, and the ID triples of each split, of shape (num_triples, 3).
    """
    splits = [(table.vocabulary, table.codes) for table in tables]  # releases the line numbers
    mapped_splits = [np.empty(codes.shape, dtype=np.int64) for _, codes in splits]
    mappings = []
    for columns in ((0, 2), (1,)):  # entities, then relations
        labels = {*values[np.flatnonzero(np.bincount(codes[:, i]))] for values, codes in splits for i in columns}
        mappings.append({label: i for i, label in enumerate(sorted(labels))})
        for (vocabulary, codes), mapped_triples in zip(splits, mapped_splits, strict=True):
            ids = np.array([mappings[-1].get(label, -1) for label in vocabulary])
            for column in columns:
                mapped_triples[:, column] = ids[codes[:, column]]
    return TriplesFactory(torch.empty(0, 3, dtype=torch.long), *mappings), list(map(torch.from_numpy, mapped_splits))


def clone_factory(factory: CoreTriplesFactory, triples: torch.Tensor, inverse: bool = False) -> CoreTriplesFactory:
    """Create a factory that shares the label mappings of another. PyKEEN's own clone would copy them.

    :param factory: the factory with the label mappings.
    :param triples: the ID triples of the new factory. shape: (num_triples, 3)
    :param inverse: the new factory's ``create_inverse_triples``.
    :return: a factory of the same class.
    """
    clone = object.__new__(type(factory))
    vars(clone).update(vars(factory))
    CoreTriplesFactory.__init__(clone, triples, factory.num_entities, factory.real_num_relations, inverse)
    return clone


class LabeledDataset(LazyDataset):
    """A dataset whose splits share their IDs and keep every triple."""

    def set_splits(self, factory: CoreTriplesFactory, splits: Sequence[torch.Tensor]) -> None:
        """Replace the splits.

        :param factory: a factory with the label mappings.
        :param splits: the training, test and validation triples, each of shape (num_triples, 3). An empty validation
            split becomes None.
        """
        self._training = clone_factory(factory, splits[0], self._create_inverse_triples)
        self._testing = clone_factory(factory, splits[1])
        self._validation = clone_factory(factory, splits[2]) if len(splits[2]) else None

    def _load_validation(self) -> None:
        """Do nothing: the validation split is loaded with the others."""

    def to_directory_binary(self, path: object) -> None:
        """Do nothing: a copy in PyKEEN's cache would become stale, and would convert the label ``007`` to ``7``.

        :param path: ignored.
        """
