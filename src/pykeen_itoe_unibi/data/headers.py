"""Header detection, and the known column names (aliases) for head, relation and tail."""

import re

import numpy as np

from ..graph import ROLES
from .table import NUMBER, Column, Table

#: A header may follow a title, but must be within this many rows of the top.
MAX_HEADER_ROWS = 20
#: The names of a row index column.
INDEX_NAME = re.compile(r"(?i)|#|id|index|row|unnamed: \d+")
_ALIASES = {
    "head": "head|h|subject|subj|s|source|src|from|start|lhs|entity1|node1",
    "relation": "predicate|relation|r|rel|relationship|pred|p|property|edge|type",
    "tail": "tail|t|object|obj|o|target|dst|dest|destination|to|end|rhs|entity2|node2",
}


def get_role(name: str) -> str | None:
    """Return head, relation or tail if ``name`` is an alias, ignoring case, punctuation and a suffix such as _id."""
    name, suffixes = re.sub(r"[\W_]", "", name.lower()), "id|name|label|entity|node|type|uri|s"
    return next((role for role, aliases in _ALIASES.items() if re.fullmatch(f"({aliases})({suffixes})?", name)), None)


def match_aliases(names: list[str]) -> dict[str, int]:
    """Return the position of the first alias of each role, or nothing if fewer than two roles have one."""
    roles = list(map(get_role, names))
    return {role: roles.index(role) for role in ROLES if role in roles} if len(set(roles) - {None}) > 1 else {}


def find_header(table: Table, num_roles: int, has_header: bool | None) -> int | None:
    """Return the row index of a header that is known from ``has_header`` or recognized by its names, or None."""
    if table.lines[0] == 0 or has_header is False:
        return None if table.lines[0] else 0
    width = max(min(num_roles, int(table.codes.any(0).sum())), 2)  # rows with fewer non-blank cells are titles
    for index in np.flatnonzero(np.count_nonzero(table.codes[:MAX_HEADER_ROWS], axis=1) >= width).tolist():
        if _is_default_header(table, index) or _is_alias_header(table, index, width, bool(has_header)):
            return index
        if not table.get_row(index)[0].startswith("#"):
            return index if has_header else None
    return 0 if has_header else None


def _is_default_header(table: Table, index: int) -> bool:
    """Check whether the row is the 0, 1, 2 that pandas writes for unnamed columns, and cannot be a triple of IDs."""
    row = table.get_row(index)
    if len(row) > 3 and row == ["", *map(str, range(len(row) - 1))]:  # the first column is an index, unless it is blank
        return bool(table.codes[index:, 0].any())
    return row == list(map(str, range(len(row)))) and not all(Column(table, i, index + 1).is_numeric for i in range(3))


def _is_alias_header(table: Table, index: int, width: int, has_header: bool) -> bool:
    """Check whether the row has an alias for each of ``width`` columns, or two aliases and does not look like data."""
    row = table.get_row(index)
    aliases = match_aliases(row)
    is_complete, are_words = len(aliases) >= width, all(len(row[i]) > 1 for i in aliases.values())
    if not aliases or not (is_complete or are_words):
        return False
    # Aliases may also be labels, as in the triple (source, type, river). Then its relation usually recurs below.
    unnamed = [i for i, name in enumerate(row) if not get_role(name) and not INDEX_NAME.fullmatch(name)]
    relation_positions = [aliases["relation"]] if "relation" in aliases else unnamed[:1]
    is_header = has_header or (is_complete and are_words) or not _has_recurring_value(table, index, relation_positions)
    if not is_header and "relation" not in aliases:
        raise table.create_error(index, f"{row} may be a header. Set --header or --no-header.")
    return is_header


def is_header_of(table: Table, index: int, positions: dict[str, int]) -> bool:
    """Check whether a row is certainly a header, given the position of each role.

    It must have an alias in the matching column, or text above a numeric column, and its values must not recur.
    """
    row, selected = table.get_row(index), list(positions.values())
    has_alias = any(len(row[i]) > 1 and get_role(row[i]) == role for role, i in positions.items())
    below_text = (Column(table, i, index + 1) for i, name in enumerate(row) if name and not NUMBER.fullmatch(name))
    has_names = has_alias or (len(table.codes) > index + 2 and any(column.is_numeric for column in below_text))
    return has_names and all(row[i] for i in selected) and not _has_recurring_value(table, index, selected)


def _has_recurring_value(table: Table, index: int, positions: list[int]) -> bool:
    """Check whether a value of the row recurs below it, within these columns. Copies of the row do not count."""
    row, later_rows = table.codes[index], table.codes[index + 1 :]
    return bool((np.isin(later_rows[:, positions], row[positions]).any(1) & (later_rows != row).any(1)).any())


def may_be_header(table: Table, index: int, positions: list[int]) -> bool:
    """Check whether a row's values occur only once in the given columns, while that is rare for the rows below."""
    codes = table.codes[index:, positions]
    has_identifier = any(re.search(r"^[-+\d.]+$|^/|://|^Q\d\d", value) for value in table.vocabulary[codes[0]])
    if has_identifier or len(codes) < 4 or codes[0, 1] in codes[1:, 1]:
        return False
    is_unique = (np.bincount(codes.ravel()) == 1)[codes]
    if is_unique[0].all():
        return bool(is_unique[1:].all(1).mean() < 0.05)
    # One column name may coincide with a label. Detecting that case needs a larger sample.
    has_enough_rows = len(codes) >= 1000 or (len(codes) >= 50 and is_unique[1:].any(1).mean() < 0.05)
    return bool(has_enough_rows and is_unique[0].sum() == 2 and is_unique[1:, 1].mean() < 0.001)
