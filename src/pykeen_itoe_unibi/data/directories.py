"""Assignment of a directory's files to the training, test and validation splits."""

import logging
import re

from .files import Location, get_uncompressed_name, list_directory

logger = logging.getLogger(__name__)

#: Each split, and the pattern that identifies it in a file name.
SPLITS = {"train": "train|training", "test": "test|testing", "valid": "valid|validation|val|dev"}
#: Words in a file name that do not qualify its content, unlike "negatives" in test_negatives.
_STOP_WORDS = "set|data|dataset|split|triples|triplets|edges|facts|graph|kg"
_IGNORED_SUFFIXES = (".py", ".ipynb", ".sh", ".md", ".log")


def find_split_files(directory: Location) -> dict[str, Location]:
    """Find the training file, and any test and validation files.

    :param directory: the directory to search.
    :return: the file of each split that is present, in the order of ``SPLITS``.
    :raises ValueError: if the training file is missing, or if the file of a split is ambiguous.
    """
    names = {file: get_uncompressed_name(file) for file in list_directory(directory) if file.is_file()}
    unused = [file for file, name in names.items() if name.suffix not in _IGNORED_SUFFIXES]
    split_files, known_qualifiers = {}, set[str]()
    for split, aliases in SPLITS.items():
        pattern = re.compile(rf"(?<![a-z])({aliases})(?=({_STOP_WORDS})?(?![a-z]))")
        candidates = {x: _find_qualifiers(names[x].stem, pattern) for x in unused if pattern.search(names[x].stem)}
        matches = (
            [file for file in candidates if pattern.fullmatch(names[file].name.partition(".")[0])]
            or [file for file, qualifiers in candidates.items() if qualifiers <= known_qualifiers]
            or [file for file, qualifiers in candidates.items() if qualifiers == {"2id"}]
            # The qualifiers of the training file may be the graph's name, which the other files then share.
            or (list(candidates) if split == "train" else [])
        )
        if len(matches) > 1:
            raise ValueError(f"{directory} has several {split} files ({', '.join(x.name for x in matches)}); keep one.")
        if matches:
            split_files[split] = matches[0]
            known_qualifiers |= candidates[matches[0]]
            unused.remove(matches[0])
        elif file := next(iter(candidates), None):
            new_name = split + file.name[len(names[file].stem) :]
            raise ValueError(f"{file} may contain the {split} triples. If so, rename it to {new_name}; else move it.")
        elif split == "train":
            raise ValueError(f"{directory} has no training file, such as train.tsv or train.csv.")
    if ignored := [file.name for file in unused if "2id." not in file.name]:
        logger.info("%s: ignored files: %s.", directory, ", ".join(ignored[:30]))
    return split_files


def _find_qualifiers(stem: str, split_pattern: re.Pattern[str]) -> set[str]:
    """Return the words of a file name other than the split's name and the stop words."""
    return set(re.findall(r"[^\W_]+", split_pattern.sub(" ", stem))) - set(_STOP_WORDS.split("|"))
