"""Readers for the auxiliary files of inference: candidate labels and display names."""

import csv
from collections.abc import Callable
from pathlib import Path

from ..graph import normalize_label
from .delimited import DELIMITERS
from .files import read_lines
from .formats import parse_source


def read_names(path: str | Path, encoding: str = "utf-8") -> dict[str, str]:
    """Read display names.

    :param path: a table with labels in the first column and their display names in the second.
    :param encoding: the text encoding.
    :return: the display name of each label that has one.
    """
    table, _ = parse_source(path, encoding, None, 2)
    if not table.codes[:, 1].any():
        raise ValueError(f"{path} needs two columns: a label and its name.")
    return {label: name for label, name in table.vocabulary[table.codes[:, :2]].tolist() if name}


def read_labels(path: str | Path, is_label: Callable[[str], bool], encoding: str = "utf-8") -> list[str]:
    """Read one label from each non-blank line.

    :param path: a text file.
    :param is_label: checks whether a label is known. If a line is not, but its first cell is, that cell is used.
    :param encoding: the text encoding.
    :return: the labels, in file order.
    """

    def parse_label(line: str) -> str:
        first_cells = (normalize_label(next(csv.reader([line], delimiter=x))[0]) for x in DELIMITERS)
        return next(filter(is_label, (normalize_label(line), *first_cells)), normalize_label(line))

    return [parse_label(line) for line in read_lines(Path(path), encoding) if normalize_label(line)]
