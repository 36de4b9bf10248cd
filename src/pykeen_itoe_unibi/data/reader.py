"""Readers for triples and queries."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph import ROLES, normalize_label
from .formats import Source, parse_source
from .layout import select_triples
from .table import Table

logger = logging.getLogger(__name__)

type Columns = str | Sequence[str | int] | None


def read_triples(
    source: Source,
    columns: Columns = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    skip_blank: bool = False,
    header: bool | None = None,
) -> np.ndarray:
    """Read labeled triples.

    :param source: a DataFrame, or a table or RDF file, which may be compressed.
    :param columns: the head, relation and tail columns, by name or by position from 1, such as ``"1,3,2"``. Two columns
        are the heads and tails of a graph with the single relation ``linked_to``.
    :param encoding: the text encoding.
    :param delimiter: one character, ``"space"`` or ``"tab"``. By default a tab, a comma or a semicolon is detected.
    :param skip_blank: whether to skip the rows with a blank cell and log their count, instead of raising an error.
    :param header: whether the table has a header. By default it is detected.
    :return: the head, relation and tail strings. shape: (num_triples, 3)
    :raises ValueError: if the source is invalid or ambiguous. The message names the file, the line and the cause.
    """
    return read_table(source, columns, encoding, delimiter, skip_blank, header).labels


def read_queries(source: Source, columns: Columns = None, *args: Any, **kwargs: Any) -> np.ndarray:
    """Read queries: triples in which exactly one element, the prediction target, is blank or ``?``.

    :param source: a DataFrame or a table file, which may be compressed.
    :param columns: the head, relation and tail columns, by name or by position from 1. Two columns are a head and a
        relation, as are those of a two-column file unless its header names other roles.
    :param args: ``encoding``, ``delimiter``, ``skip_blank`` and ``header``, as for :func:`read_triples`. The target
        does not count as a blank cell.
    :param kwargs: the same options, by name.
    :return: the head, relation and tail strings, with None for the target. shape: (num_queries, 3)
    :raises ValueError: if the source is invalid or ambiguous. The message names the file, the line and the cause.
    """
    return read_table(source, columns, *args, **kwargs, queries=True).labels


def read_table(
    source: Source,
    columns: Columns = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    skip_blank: bool = False,
    header: bool | None = None,
    *,
    queries: bool = False,
) -> Table:
    """Read triples or queries in encoded form, with their line numbers. See :func:`read_triples` for the options.

    :param queries: whether to read queries, as :func:`read_queries` does.
    :return: a table with the columns head, relation and tail.
    """
    selected = [] if columns is None else columns.split(",") if isinstance(columns, str) else columns
    selected = [normalize_label(str(column)) for column in selected]
    if columns is not None and (len(selected) not in (2, 3) or len(set(selected)) < len(selected)):
        raise ValueError(f"--columns takes three different columns, for head, relation and tail, not {columns!r}.")
    table, is_triples = parse_source(source, encoding, delimiter, 2 if queries else len(selected) or 3)
    table = table if is_triples else select_triples(table, selected, header, queries)
    return _validate_rows(table, skip_blank, queries)


def _validate_rows(table: Table, skip_blank: bool, queries: bool) -> Table:
    """Reject or remove the rows with missing elements. The target of each query is set to None in place."""
    is_blank = table.codes == 0
    if queries:
        table.codes[(table.vocabulary == "?")[table.codes]] = 0
        table.vocabulary[0] = None
    is_invalid = np.count_nonzero(table.codes == 0, axis=1) != 1 if queries else is_blank.any(1)
    if not is_invalid.any():
        return table
    is_skippable = is_invalid & is_blank.any(1) & ~is_invalid.all()
    for index in np.flatnonzero(is_invalid & ~is_skippable if skip_blank else is_invalid)[:1].tolist():
        missing_role = ROLES[is_blank[index].argmax()]
        cause = "a query has exactly one blank or '?' element." if queries else f"the {missing_role} is missing."
        advice = f" Rows with a blank cell: {is_skippable.sum():,}. Skip them with --skip-blank."
        raise table.create_error(index, cause + advice if is_skippable[index] else cause)
    skipped = table.lines[is_invalid]
    logger.warning("%s: skipped %s rows with a blank cell, from line %s on.", table.source, len(skipped), skipped[0])
    return table.select_rows(~is_invalid)
