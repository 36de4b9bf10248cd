"""A user's graph as a PyKEEN dataset."""

import difflib
import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pykeen.datasets  # may be partially initialized here, so its attributes are accessed only in functions
from torch import Tensor

from ..graph import compute_leakage, find_mirrors, split_triples
from .directories import SPLITS, find_split_files
from .files import open_archive
from .labelled import LabeledDataset, map_to_ids
from .reader import Columns, read_table

logger = logging.getLogger(__name__)


class GraphFiles(LabeledDataset):
    """A dataset from one file of triples, or from a directory with train, valid and test files.

    Missing splits are sampled deterministically from the training triples, without leakage through symmetric, inverse
    or duplicate relations.
    """

    def __init__(
        self,
        path: Any,
        columns: Columns = None,
        encoding: str = "utf-8",
        delimiter: str | None = None,
        create_inverse_triples: bool = False,
        skip_blank: bool = False,
        header: bool | None = None,
    ) -> None:
        """Read and split the triples.

        :param path: a file, a directory, a zip archive of either, or a DataFrame.
        :param columns: the head, relation and tail columns, by name or by position from 1. Two columns are the heads
            and tails of a graph with one relation.
        :param encoding: the text encoding.
        :param delimiter: one character, ``"space"`` or ``"tab"``. By default a tab, a comma or a semicolon is detected.
        :param create_inverse_triples: whether the training factory creates inverse triples.
        :param skip_blank: whether to skip the rows with a blank cell and log their count, instead of raising an error.
        :param header: whether each table has a header. By default it is detected.
        :raises ValueError: if a file is invalid or ambiguous, or a split contains only triples of other splits.
        """
        self._create_inverse_triples = create_inverse_triples
        with open_archive(path) if isinstance(path, str | Path) else nullcontext(path) as source:
            is_directory = not isinstance(source, pd.DataFrame) and source.is_dir()
            sources = find_split_files(source) if is_directory else {"train": source}
            tables = (read_table(x, columns, encoding, delimiter, skip_blank, header) for x in sources.values())
            factory, tensors = map_to_ids(tables)
        sizes = factory.num_entities, factory.real_num_relations
        splits = dict(zip(sources, deduplicate_triples(tensors, *sizes), strict=True))
        if duplicate_count := sum(map(len, tensors)) - sum(map(len, splits.values())):
            logger.info("Removed %s duplicate triples. Precedence: train, test, valid.", duplicate_count)
        del tensors  # so that the memory of the unsplit triples is released after splitting
        mirrors = find_mirrors(splits.values(), *sizes)
        for name in list(splits)[1:]:
            if not len(splits[name]):
                raise ValueError(f"Every triple of {sources[name]} is also in another split, so none can be evaluated.")
            leakage = compute_leakage(splits["train"], splits[name], mirrors)
            logger.info("Leakage: %.1f%% of the %s triples mirror a training triple.", 100 * leakage, name)
        #: The names of the splits that had no file, and were sampled from the training triples.
        self.sampled_splits = [name for name in SPLITS if name not in splits]
        splits["train"], *held_out = split_triples(splits["train"], len(self.sampled_splits), sizes[0], mirrors)
        splits |= zip(self.sampled_splits, held_out, strict=True)
        self.set_splits(factory, [splits[name] for name in SPLITS])


def deduplicate_triples(splits: list[Tensor], num_entities: int, num_relations: int) -> list[Tensor]:
    """Sort each split, and remove triples that are repeated within it or occur in an earlier split.

    :param splits: the ID triples, each of shape (num_triples, 3). They are overwritten, to limit peak memory.
    :param num_entities: the number of entities.
    :param num_relations: the number of relations.
    :return: views of ``splits``, each of shape (num_unique_triples, 3).
    """
    split_keys: list[np.ndarray] = []
    shape = (num_entities, num_relations, num_entities)
    for triples in splits:
        keys = np.sort(np.ravel_multi_index(tuple(triples.numpy().T), shape))
        keys = keys[np.append(True, keys[1:] != keys[:-1])]
        for earlier in filter(len, split_keys):
            keys = keys[earlier[np.searchsorted(earlier, keys).clip(max=len(earlier) - 1)] != keys]
        split_keys.append(keys)
        for column, divisor in enumerate((num_relations * num_entities, num_entities, 1)):
            triples.numpy()[: len(keys), column] = keys // divisor % shape[column]
    return [triples[: len(keys)] for triples, keys in zip(splits, split_keys, strict=True)]


def load_dataset(graph: Any, **read_options: Any) -> pykeen.datasets.Dataset:
    """Resolve a graph argument to a dataset.

    :param graph: a file, a directory, a DataFrame, or a PyKEEN dataset's name, class or instance.
    :param read_options: keyword arguments for :class:`GraphFiles`.
    :return: the dataset.
    """
    if isinstance(graph, pykeen.datasets.Dataset | type):
        return graph() if isinstance(graph, type) else graph
    if not isinstance(graph, str | Path) or Path(graph).exists():
        return GraphFiles(graph, **read_options)
    try:
        dataset_class = pykeen.datasets.dataset_resolver.lookup(str(graph))
    except KeyError:
        matches = difflib.get_close_matches(str(graph).lower(), sorted(pykeen.datasets.dataset_resolver.options))
        hint = f" Nearest datasets: {', '.join(matches)}." if matches else ""
        raise ValueError(f"{graph} is not a file, a directory or a PyKEEN dataset.{hint}") from None
    return dataset_class()  # bypasses PyKEEN's cache, which converts numeric labels to numbers
