"""Parsing of delimited text (TSV and CSV)."""

import csv
import itertools
import re
from collections.abc import Iterator

from ..graph import normalize_label
from .table import Rows, Table, encode_rows

DELIMITERS = "\t,;"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def parse_delimited(source: str, lines: Iterator[str], delimiter: str | None, min_columns: int) -> Table:
    """Parse delimited text. If ``delimiter`` is None, select the one that gives most lines ``min_columns`` cells."""
    sample = list(itertools.islice(lines, 1000))
    lines = itertools.chain(sample, lines)
    delimiter = _DELIMITER_NAMES.get(delimiter or "", delimiter) or _detect_delimiter(source, sample, min_columns)
    if len(delimiter) != 1:
        raise ValueError(f"--delimiter must be one character, not {delimiter!r}.")
    if delimiter == "\t":  # in TSV a quote is usually part of the label, so it never joins cells or lines
        return encode_rows(source, enumerate((line.rstrip("\r\n").split("\t") for line in lines), 1), _unquote_tsv)
    return encode_rows(source, _parse_csv(source, lines, delimiter))


def _detect_delimiter(source: str, sample: list[str], min_columns: int) -> str:
    lines = {number: line for number, line in enumerate(sample, 1) if line.strip()}
    counts = {"\t": sum(line.strip().count("\t") + 1 >= min_columns for line in sample)}
    counts |= {x: sum(len(next(csv.reader([line], delimiter=x))) >= min_columns for line in sample) for x in ",;"}
    if counts[","] == counts[";"] > counts["\t"]:
        raise ValueError(f"{source}, line 1: the delimiter may be a comma or a semicolon. Set --delimiter.")
    # If no line has enough cells, any delimiter that occurs is used, so that the error names the missing cell.
    candidates = [x for x in DELIMITERS if not lines or any(x in line for line in lines.values())]
    if not candidates:
        raise ValueError(f'{source}, line {min(lines)}: no tab, comma or semicolon. Set --delimiter space, "|", etc.')
    return max(candidates, key=counts.__getitem__)


def _parse_csv(source: str, lines: Iterator[str], delimiter: str) -> Rows:
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            if reader.line_num > number and any("\n" in cell.strip() or "\r" in cell.strip() for cell in row):
                raise csv.Error("a cell spans several lines")
            yield number, row
            number = reader.line_num + 1
    except csv.Error as error:
        advice = 'Quote the cell, and write each quote inside it as "".'
        raise ValueError(f"{source}, line {number}: a quote is misplaced or not closed ({error}). {advice}") from None


def _unquote_tsv(values: list[str]) -> list[str]:
    """Remove quotes only if all values are consistent with a spreadsheet's minimal or non-numeric quoting."""
    contents = {value: match[1] for value in values if (match := _QUOTED.fullmatch(value))}
    is_minimal = all(re.search('[",;]', content) for content in contents.values())
    is_non_numeric = all(value in contents or re.fullmatch(r"[-+\d.eE]*", value) for value in values)
    if not (is_minimal or is_non_numeric) or any('"' in value and value not in contents for value in values):
        return values
    return [normalize_label(contents[value].replace('""', '"')) if value in contents else value for value in values]
