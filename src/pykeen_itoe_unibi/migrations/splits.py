"""The dataset split of checkpoints that were started in format 1."""

import logging

import torch
from pykeen.datasets import Dataset

from ..data.graphs import GraphFiles, deduplicate_triples
from ..graph import Mirrors, compute_leakage, create_empty_triples, split_triples

logger = logging.getLogger(__name__)


def restore_format_1_split(dataset: Dataset) -> None:
    """Sample the held-out splits again as format 1 did, so that a run of that format can resume on the same triples.

    Format 1 ignored mirrored triples, so training triples may leak test triples. In that case a warning is logged.

    :param dataset: the dataset, which is modified in place. Only the sampled splits of a ``GraphFiles`` change.
    """
    if not isinstance(dataset, GraphFiles) or not dataset.sampled_splits:
        return
    factories = {"train": dataset.training, "test": dataset.testing, "valid": dataset.validation}
    splits = {name: create_empty_triples() if x is None else x.mapped_triples for name, x in factories.items()}
    names, sizes = ["train", *dataset.sampled_splits], (dataset.num_entities, dataset.training.real_num_relations)
    (triples,) = deduplicate_triples([torch.cat([splits[name] for name in names])], *sizes)
    no_mirrors = Mirrors(create_empty_triples(), *sizes)
    splits |= zip(names, split_triples(triples, len(names) - 1, dataset.num_entities, no_mirrors), strict=True)
    dataset.set_splits(dataset.training, list(splits.values()))
    if leakage := compute_leakage(splits["train"], splits["test"]):
        logger.warning(
            "This run started with a split in which %.0f%% of the test triples mirror a training triple. This leakage "
            "inflates its metrics. For unbiased metrics, train again with --overwrite after it has finished.",
            100 * leakage,
        )
