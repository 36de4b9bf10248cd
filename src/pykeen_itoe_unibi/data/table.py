"""A dictionary-encoded table of strings, the common output of all file formats, and statistics of its columns."""

import itertools
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pandas as pd

from ..graph import normalize_label

#: Pairs of a line number and the cells of that line.
type Rows = Iterable[tuple[int, Sequence[str]]]

#: A fraction, a date or a time of day, or Unix time in seconds or milliseconds.
_MEASUREMENT = re.compile(
    r"(?i)[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\d+e[-+]\d+|\d+ ?%)|1\d{9}(\d{3})?"
    r"|(\d{1,4}([-/.]\d{1,2}[-/.]\d{1,4}|-\d\d)|\d+:\d\d)([T :][\d:.+ APMZ-]*)?"
)
NUMBER = re.compile(_MEASUREMENT.pattern + r"|[-+]?\d+")


@dataclass
class Table:
    """The non-blank rows of a source. Each cell is an index into a vocabulary, which uses less memory than a string."""

    #: The name of the source, for messages.
    source: str
    #: The distinct cell values. Index 0 is the blank cell. shape: (num_values,)
    vocabulary: np.ndarray
    #: The vocabulary index of each cell. Short rows are padded with 0. shape: (num_rows, num_columns)
    codes: np.ndarray
    #: The line number of each row, from 1. A DataFrame, Parquet, Turtle and RDF/XML number their rows or statements,
    #: and the column names of a DataFrame are line 0. shape: (num_rows,)
    lines: np.ndarray

    def __post_init__(self) -> None:
        if not len(self.codes):
            raise ValueError(f"{self.source} contains no triples.")

    @property
    def labels(self) -> np.ndarray:
        """The decoded cells. shape: (num_rows, num_columns)"""
        return self.vocabulary[self.codes]

    def get_row(self, index: int) -> list[str]:
        """Decode one row."""
        return self.vocabulary[self.codes[index]].tolist()

    def select_rows(self, rows: slice | np.ndarray) -> Table:
        """Return the rows in a slice, or in a Boolean mask of shape (num_rows,)."""
        return Table(self.source, self.vocabulary, self.codes[rows], self.lines[rows])

    def create_error(self, index: int, cause: str) -> ValueError:
        """Create an error that names the source and the line of row ``index``."""
        return ValueError(f"{self.source}, line {self.lines[index]}: {cause}")


class Column:
    """Statistics of the column at ``position``, from row ``start`` on. Value types are estimated from a sample."""

    def __init__(self, table: Table, position: int, start: int = 0) -> None:
        codes = table.codes[start:, position]
        sample = [value for value in table.vocabulary[codes[:: len(codes) // 500 + 1]] if value]
        self.is_numeric = sum(bool(NUMBER.fullmatch(value)) for value in sample) > 0.9 * len(sample)
        #: Whether the values are weights or times, as opposed to integer IDs or text.
        self.is_measurement = self.is_numeric and sum(bool(_MEASUREMENT.fullmatch(x)) for x in sample) > len(sample) / 5
        #: Whether the column contains each non-blank vocabulary entry. shape: (num_values - 1,)
        self.mask = np.bincount(codes, minlength=len(table.vocabulary))[1:] > 0
        #: The number of distinct values.
        self.cardinality = int(self.mask.sum())


def encode_rows(source: str, rows: Rows, transform: Callable[[list[str]], list[str]] = list) -> Table:
    """Encode rows as a table of normalized labels with at least three columns.

    :param source: the name of the source, for messages.
    :param rows: the numbered rows. Blank ones are dropped.
    :param transform: maps the list of distinct cell values to their replacements.
    :return: the table.
    """
    value_to_code: defaultdict[str, int] = defaultdict(itertools.count(1).__next__, {"": 0})
    flat_codes, widths, lines = array("i"), array("i"), array("i")
    for line, row in rows:
        flat_codes.extend(map(value_to_code.__getitem__, row))
        widths.append(len(row))
        lines.append(line)
    new_codes, vocabulary = pd.factorize(np.array(transform(list(map(normalize_label, value_to_code))), dtype=object))
    if (width := int(np.max(widths, initial=3))) * len(widths) > 10 * len(flat_codes) + 10**7:
        raise ValueError(f"{source}, line {lines[widths.index(width)]}: {width:,} cells, far more than other lines.")
    codes = np.zeros((len(widths), width), dtype=np.int32)
    codes[np.arange(width) < np.asarray(widths)[:, None]] = new_codes.astype(np.int32)[np.asarray(flat_codes)]
    return Table(source, vocabulary, codes, np.asarray(lines)).select_rows(codes.any(1))


def encode_frame(frame: pd.DataFrame, source: str = "The DataFrame") -> Table:
    """Encode a DataFrame. Its column names become line 0, unless they are the default 0, 1, 2, ..."""
    header = [] if list(frame.columns) == list(range(frame.shape[1])) else [(0, list(map(str, frame.columns)))]
    rows = frame.astype(object).where(frame.notna(), "").itertuples(index=False, name=None)
    return encode_rows(source, itertools.chain(header, enumerate((list(map(_format_cell, row)) for row in rows), 1)))


def _format_cell(value: object) -> str:
    """Format a value independently of its column's dtype: one missing value makes pandas store 1 as 1.0."""
    if isinstance(value, str):
        return value
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime) else str(value)
