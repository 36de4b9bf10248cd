"""The papers' benchmarks, with every validation and test triple.

IDs are assigned over all three splits, whereas PyKEEN drops triples with an entity that does not occur in training.

PyKEEN loads this module while partially initialized, so it must import neither ``pykeen.nn`` nor ``pykeen.models``.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from docdata import parse_docdata
from pykeen.datasets.freebase import FB15k237
from pykeen.datasets.wordnet import WN18RR
from pystow.utils import download

from .files import Location, open_archive
from .labelled import LabeledDataset, map_to_ids
from .reader import read_table


def _load_splits(dataset: LabeledDataset, files: Iterable[Location]) -> None:
    """Set the splits of ``dataset`` from its training, test and validation files, which are TSV without a header."""
    dataset.set_splits(*map_to_ids(read_table(file, "1,2,3", delimiter="\t", header=False) for file in files))


@parse_docdata
class WN18RRFull(LabeledDataset, WN18RR):
    """WN18RR with all 3,134 test triples.

    ---
    name: WN18RR (all test triples)
    statistics:
        entities: 40943
        relations: 11
        training: 86835
        testing: 3134
        validation: 3034
        triples: 93003
    citation:
        author: Dettmers
        year: 2018
        link: https://arxiv.org/abs/1707.01476
    """

    def _cache_sub_directories(self) -> Iterable[str]:
        yield "wn18rr"  # reuses the download of PyKEEN's dataset

    def _load(self) -> None:
        if not all(path.is_file() for path in self._get_paths()):
            self._extract(self._get_bytes())
        _load_splits(self, self._get_paths())


@parse_docdata
class FB15k237Full(LabeledDataset, FB15k237):
    """FB15k-237 with all 20,466 test triples.

    ---
    name: FB15k-237 (all test triples)
    statistics:
        entities: 14541
        relations: 237
        training: 272115
        testing: 20466
        validation: 17535
        triples: 310116
    citation:
        author: Toutanova
        year: 2015
        link: https://aclanthology.org/W15-4007
    """

    def _cache_sub_directories(self) -> Iterable[str]:
        yield "fb15k237"  # reuses the download of PyKEEN's dataset

    def _load(self) -> None:
        download(self.url, self.path, force=False)
        with open_archive(self.path) as directory:
            _load_splits(self, (directory / name for name in ("train.txt", "test.txt", "valid.txt")))


@parse_docdata
class YAGO310DR(LabeledDataset):
    """YAGO3-10 without its duplicate and reverse relations.

    ---
    name: YAGO3-10-DR
    statistics:
        entities: 122837
        relations: 36
        training: 732556
        testing: 3390
        validation: 3359
        triples: 739305
    citation:
        author: Akrami
        year: 2020
        link: https://arxiv.org/abs/2003.08001
    """

    _commit = "ee7304c6892d7ecc10d0e23a2d84371568fc5edf"
    url = f"https://raw.githubusercontent.com/idirlab/kgcompletion/{_commit}/datasets/YAGO3-10-DR"
    #: The git blob hash of the training, test and validation files.
    checksums = {
        "train.txt": "f609fcb5608139cbd26d03692830873b9340bd21",
        "test.txt": "67e9a6cecb4feea10071ba5ec369ec82a9c84eea",
        "valid.txt": "a264b9cabf9c4db7c66894864c86592e217bfc25",
    }

    def __init__(self, cache_root: Any = None, eager: bool = False, create_inverse_triples: bool = False) -> None:
        """Initialize the dataset.

        :param cache_root: the download directory. The default is in PyKEEN's data directory.
        :param eager: whether to load the triples now, instead of on first access.
        :param create_inverse_triples: whether the training factory creates inverse triples.
        """
        self.cache_root = self._help_cache(cache_root)
        self._create_inverse_triples = create_inverse_triples
        if eager:
            self._load()

    def _load(self) -> None:
        _load_splits(self, map(self._download_file, self.checksums))

    def _download_file(self, name: str) -> Path:
        """Download a file unless it is cached, and verify its checksum."""
        path = self.cache_root / name
        download(f"{self.url}/{name}", path, force=False)
        content = path.read_bytes()
        if hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() != self.checksums[name]:
            raise ValueError(f"{path} does not have the expected checksum. Delete it to download it again.")
        return path
