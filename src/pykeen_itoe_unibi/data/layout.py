"""Selection of a table's data rows, and of its head, relation and tail columns. Ambiguity is an error."""

import logging
import re
import shlex

import numpy as np

from ..graph import ROLES
from .headers import INDEX_NAME, MAX_HEADER_ROWS, find_header, get_role, is_header_of, match_aliases, may_be_header
from .table import Column, Table

logger = logging.getLogger(__name__)

_WEIGHT_NAME = "(?i)(?<![a-z])(weight|score|count|value|rating|confidence|time(stamp)?|date|year)s?(?![a-z])"
_RELATION_NAME = "(?i)rel|pred"
_COLUMNS_HELP = "Select with --columns HEAD,RELATION,TAIL, or HEAD,TAIL for one relation, by name or position from 1."


def select_triples(table: Table, columns: list[str], has_header: bool | None, queries: bool) -> Table:
    """Select the triples of a table.

    :param table: the table.
    :param columns: the names or the positions from 1 that the user selected, or an empty list.
    :param has_header: whether the table has a header, or None to detect it.
    :param queries: whether the rows are queries, in which one column may be blank or absent.
    :return: a table with the columns head, relation and tail.
    :raises ValueError: if the layout is ambiguous, or ``columns`` does not match the table.
    """
    top_rows = table.select_rows(slice(MAX_HEADER_ROWS)).labels.tolist()
    roles = ROLES if len(columns) != 2 else ("head", "relation" if queries else "tail")
    if are_names := not all(column.isdecimal() and int(column) > 0 for column in columns):
        header = next((i for i, row in enumerate(top_rows) if all(row.count(name) == 1 for name in columns)), None)
        if header is None:
            raise table.create_error(0, f"no header has each of the --columns {columns} once. Found {top_rows[0]}.")
        indices = [top_rows[header].index(name) for name in columns]
    else:
        header, indices = find_header(table, len(roles), has_header), [int(column) - 1 for column in columns]
    if max(indices, default=0) >= len(top_rows[0]):
        raise table.create_error(0, f"there is no column {max(indices) + 1} for --columns. The row is {top_rows[0]}.")
    positions = dict(zip(roles, indices, strict=False)) or _assign_columns(table, header, queries)
    if header is None:  # comments and a spreadsheet's "sep=" line may precede the data
        start = next((i for i, row in enumerate(top_rows) if not row[0].startswith(("#", "sep=")) or any(row[1:])), 0)
        table = table.select_rows(slice(start, None))
        header = _find_unknown_header(table, positions, bool(columns), queries) if has_header is None else None
    data, names = (table, []) if header is None else (_remove_header(table, header), table.get_row(header))
    if are_names or not columns:
        _reject_extra_columns(data, names, positions, are_names)
    if not columns and not queries and (cause := _find_column_conflict(data, names, positions, table.lines[0] == 0)):
        raise _create_layout_error(data, names, 0, cause)
    vocabulary, codes = data.vocabulary, np.zeros((len(data.codes), 3), dtype=np.int32)
    for role, position in positions.items():
        codes[:, ROLES.index(role)] = data.codes[:, position]
    if not queries and "relation" not in positions:
        vocabulary, codes[:, 1] = np.append(vocabulary, "linked_to"), len(vocabulary)
    return Table(table.source, vocabulary, codes, data.lines)


def _assign_columns(table: Table, header: int | None, queries: bool) -> dict[str, int]:
    """Assign the roles by alias, and the remaining roles in order to the columns that are not an index."""
    names = [] if header is None else table.get_row(header)
    aliases = match_aliases(names)
    # The values of queries are not checked, so an alias must not be assigned to a role by its position.
    excluded = [i for i, name in enumerate(names) if INDEX_NAME.fullmatch(name) or (queries and get_role(name))]
    unassigned = [i for i in np.flatnonzero(table.codes.any(0)).tolist() if i not in (*aliases.values(), *excluded)]
    if not aliases and not (queries and names):  # adjacent columns; in queries, a blank first column is the target
        first = 0 if queries else min([*unassigned, table.codes.shape[1] - 3])
        unassigned = [i for i in range(first, first + 3) if i not in excluded]
    return aliases | dict(zip([role for role in ROLES if role not in aliases], unassigned, strict=False))


def _find_unknown_header(table: Table, positions: dict[str, int], has_columns: bool, queries: bool) -> int | None:
    """Return the first complete row if the user's columns confirm it as a header. Raise an error if it may be one."""
    index = 0 if queries else int(table.codes[:MAX_HEADER_ROWS, list(positions.values())].all(1).argmax())
    if has_columns and is_header_of(table, index, positions):
        return index
    if not queries and may_be_header(table, index, list(positions.values())):
        cause = f"{table.get_row(index)} may be a header, above the row {table.get_row(index + 1)}"
        raise table.create_error(index, f"{cause}. Set --no-header, or --header and --columns. {_COLUMNS_HELP}")
    return None


def _remove_header(table: Table, header: int) -> Table:
    """Remove the header, the title above it, and the copies of it that result from concatenating files."""
    is_data = np.arange(len(table.codes)) > header
    if line := table.lines[header]:  # line 0 is a DataFrame's column names
        is_data &= (table.codes != table.codes[header]).any(1)
        skipped = ", ".join(str(other) for other in table.lines[~is_data][:30] if other != line)
        logger.info("%s: line %s is the header.%s", table.source, line, skipped and f" Also skipped: line {skipped}.")
    return table.select_rows(is_data)


def _reject_extra_columns(data: Table, names: list[str], positions: dict[str, int], are_selected: bool) -> None:
    """Raise an error if a non-blank column has no role and is not a leading index.

    If the columns ``are_selected`` by name, only columns beyond the header count: such rows may be shifted against it.
    """
    ignored = [i for i in range(len(names)) if any(names[i:])]
    if not are_selected:
        ignored = [i for i in ignored if INDEX_NAME.fullmatch(names[i]) and all(i < x for x in positions.values())]
    if not (extra := np.setdiff1d(np.flatnonzero(data.codes.any(0)), [*positions.values(), *ignored]).tolist()):
        return
    cause = f"column {extra[0] + 1} is unexpected. It may mark false triples, or a label may contain the delimiter"
    # Specific advice is safe only if the header names each role once, and the extra columns are named and constant.
    if sorted(filter(None, map(get_role, names))) == sorted(ROLES) and all(names[i] for i in extra):
        selection = [names[positions[role]] for role in ROLES]
        if re.match(_RELATION_NAME, selection[1]) and (data.codes[:, extra] == data.codes[0, extra]).all():
            cause += f" (to ignore it, use --columns {shlex.quote(','.join(selection))})"
    raise _create_layout_error(data, names, int(np.flatnonzero(data.codes[:, extra[0]])[0]), cause)


def _find_column_conflict(data: Table, names: list[str], positions: dict[str, int], is_frame: bool) -> str | None:
    """Describe why the assigned columns may not be the head, relation and tail, or return None."""
    if missing := [role for role in ROLES if role not in positions or not data.codes[:, positions[role]].any()]:
        return f"the {missing[0]} is missing from every row"
    head, relation, tail = (Column(data, positions[role]) for role in ROLES)
    if not match_aliases(names):
        if is_frame and not "".join(names).isdecimal():
            return "the column names are not known aliases of head, relation and tail"
        return _find_order_conflict(head, relation, tail, len(data.codes))
    name, is_between = names[positions["relation"]], positions["head"] < positions["relation"] < positions["tail"]
    # Integers may be counts instead of relation IDs, and a column with a different value in each row contains edge IDs.
    may_be_ids = get_role(name) or is_between or (tail.is_numeric and relation.cardinality < tail.cardinality)
    is_weight = relation.is_measurement or (relation.is_numeric and not may_be_ids)
    is_implausible = is_weight or relation.cardinality == len(data.codes) >= 20
    is_conflict = re.search(_WEIGHT_NAME, name) or (is_implausible and not re.match(_RELATION_NAME, name))
    return f"no column names a relation, since {name!r} looks like weights, times or IDs" if is_conflict else None


def _find_order_conflict(first: Column, second: Column, third: Column, row_count: int) -> str | None:
    """Describe why the columns are unlikely to be head, relation and tail, or return None."""
    # A sparse graph between many entities, with few categories in the third column. It need not share any entities.
    has_few_categories = (
        _has_entity_cardinality(second, first)
        and 5 * third.cardinality <= min(first.cardinality, second.cardinality)
        and 2 * row_count < first.cardinality * second.cardinality
    )
    if has_few_categories or _is_entity_pair(first, second, third):
        return "the third column looks like the relation or a weight (the order head, tail, relation is 1,3,2)"
    if not first.is_numeric and _is_entity_pair(third, second, first):
        return "the first column looks like the relation (the order relation, head, tail is 2,1,3)"
    return "the second column looks like weights or times, not relations" if second.is_measurement else None


def _is_entity_pair(outer: Column, middle: Column, other: Column) -> bool:
    """Check whether ``middle`` shares its values with ``outer``, and ``other`` with neither."""
    shared, *other_shared = ((x.mask & y.mask).sum() for x, y in ((middle, outer), (other, outer), (other, middle)))
    return bool(
        # Integer relation IDs are also valid entity IDs, so their overlap alone is no evidence.
        (not middle.is_numeric or _has_entity_cardinality(middle, outer))
        and shared >= max(2, 0.3 * min(middle.cardinality, outer.cardinality))
        and max(other_shared) <= 0.1 * min(other.cardinality, outer.cardinality)
        and (other.is_numeric or other.cardinality <= middle.cardinality or shared >= max(5, 0.8 * middle.cardinality))
    )


def _has_entity_cardinality(middle: Column, entities: Column) -> bool:
    """Check whether ``middle`` has too many distinct values to be the relations among ``entities``."""
    max_ratio = 3 if middle.cardinality < 1000 else 100
    return middle.cardinality >= 20 and 20 <= entities.cardinality <= max_ratio * middle.cardinality


def _create_layout_error(data: Table, names: list[str], index: int, cause: str) -> ValueError:
    header = f", and the header is {names}" if names else ""
    return data.create_error(index, f"{cause}. The row is {data.get_row(index)}{header}. {_COLUMNS_HELP}")
