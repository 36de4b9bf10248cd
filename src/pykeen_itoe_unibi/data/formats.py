"""Selection of a parser by file name, and the parsers for Parquet, xlsx and OpenKE."""

import io
import itertools
import re
from typing import Any

import pandas as pd

from . import files, rdf
from .delimited import parse_delimited
from .table import Rows, Table, encode_frame, encode_rows

type Source = str | files.Location | pd.DataFrame

_RDF_SYNTAXES = {".ttl": "Turtle", ".n3": "Turtle", ".rdf": "RDF/XML", ".owl": "RDF/XML", ".xml": "RDF/XML"}
_BINARY_FORMATS = {".parquet": "Parquet", ".pq": "Parquet", ".xlsx": "xlsx", ".xlsm": "xlsx"}
#: Unsupported formats are rejected explicitly, since some contain commas and would be misread as CSV.
_UNKNOWN_SUFFIX = r"\.(json(l|ld)?|ndjson|nq|trig|graphml|gexf|gml|obo|ya?ml|html?|sql|xls|ods|pkl|pt|np[yz])"
_UNKNOWN_START = re.compile(r'\s*(<\?xml|<!doctype|<html|@prefix\s|@base\s|\[?\s*\{\s*"[^"]*"\s*:|\[\s*\[\s*")', re.I)


def parse_source(path: Source, encoding: str, delimiter: str | None, min_columns: int) -> tuple[Table, bool]:
    """Parse a DataFrame, or a file in the format that its name indicates.

    :param path: the DataFrame or the file, which may be compressed.
    :param encoding: the text encoding.
    :param delimiter: the delimiter of delimited text, or None to detect it.
    :param min_columns: the number of columns that delimiter detection expects.
    :return: the table, and whether the format guarantees that each row is a head, a relation and a tail.
    """
    if isinstance(path, pd.DataFrame):
        return encode_frame(path), False
    with files.open_archive(path) as file:
        source, name = str(file), files.get_uncompressed_name(file)
        if file.is_dir():
            names = ", ".join(entry.name for entry in files.list_directory(file)[:5]) or "nothing"
            raise ValueError(f"{path} contains {names}, but one file is expected. Pass the file itself.")
        if re.fullmatch(_UNKNOWN_SUFFIX, name.suffix) or name.suffix in (".tar", ".tgz", ".7z", ".rar", ".zst", ".zip"):
            raise ValueError(f"{file} has an unknown format: {name.suffix}. {files.FORMAT_HELP}")
        if name.suffix in _BINARY_FORMATS:
            return encode_frame(_read_frame(file, _BINARY_FORMATS[name.suffix]), source), False
        if name.suffix in _RDF_SYNTAXES:
            text = "".join(files.read_lines(file, encoding, max_length=2**30))
            return encode_rows(source, rdf.parse_document(source, text, _RDF_SYNTAXES[name.suffix], name.stem)), True
        if name.name in ("train2id.txt", "valid2id.txt", "test2id.txt"):
            return encode_rows(source, _parse_openke(file, encoding)), True
        lines = files.read_lines(file, encoding)
        sample = list(itertools.islice(lines, 100))
        if name.suffix == ".nt" or rdf.is_ntriples(sample):
            return encode_rows(source, rdf.parse_ntriples(source, itertools.chain(sample, lines))), True
        if match := _UNKNOWN_START.match("".join(sample)):
            raise ValueError(f"{file} has an unknown format: it starts with {match[1]!r}. {files.FORMAT_HELP}")
        return parse_delimited(source, itertools.chain(sample, lines), delimiter, min_columns), False


def _read_frame(file: files.Location, format_name: str) -> pd.DataFrame:
    with files.open_binary(file) as stream:
        buffer = io.BytesIO(stream.read())
    try:
        if format_name == "Parquet":  # with NumPy dtypes, a missing value would round long integer IDs to floats
            return pd.read_parquet(buffer, dtype_backend="numpy_nullable")
        sheets = pd.read_excel(buffer, None, header=None, dtype=object, keep_default_na=False, engine="openpyxl")
    except ImportError, MemoryError:
        raise
    except Exception as error:  # these libraries have no common exception class for a corrupt file
        raise ValueError(f"{file} is not {format_name}, or is corrupt ({error}).") from None
    # A sheet with a single column cannot contain triples.
    names = [name for name, sheet in sheets.items() if len(sheets) == 1 or (sheet != "").any().sum() > 1]
    if len(names) > 1:
        raise ValueError(f"{file} has several sheets ({', '.join(names)}). Save the one with the triples separately.")
    return sheets[names[0]] if names else pd.DataFrame()


def _parse_openke(file: files.Location, encoding: str) -> Rows:
    """Parse lines of head, tail and relation IDs. IDs are replaced by labels if the ID files exist."""
    directory: Any = file.parent
    entities, relations = (_read_openke_labels(directory / f"{x}2id.txt", encoding) for x in ("entity", "relation"))
    for number, line in _read_openke_lines(file, encoding):
        try:
            h, t, r = line.split()
            yield number, [labels[x] if labels else x for labels, x in ((entities, h), (relations, r), (entities, t))]
        except ValueError, KeyError:
            cause = "expected a head, a tail and a relation ID from entity2id.txt and relation2id.txt"
            raise ValueError(f"{file}, line {number}: {cause}.") from None


def _read_openke_labels(file: files.Location, encoding: str) -> dict[str, str]:
    id_to_label: dict[str, str] = {}
    for number, line in _read_openke_lines(file, encoding) if file.exists() else ():
        *label, label_id = line.rsplit(None, 1)
        if not (label and label_id.isdecimal()) or label_id in id_to_label:
            raise ValueError(f"{file}, line {number}: expected a label followed by a unique ID.")
        id_to_label[label_id] = label[0]
    return id_to_label


def _read_openke_lines(file: files.Location, encoding: str) -> list[tuple[int, str]]:
    """Read the numbered non-blank lines. A line count on the first line is verified and removed."""
    lines = [(number, line.strip()) for number, line in enumerate(files.read_lines(file, encoding), 1) if line.strip()]
    if lines and lines[0][1].isdecimal() and int(count := lines.pop(0)[1]) != len(lines):
        raise ValueError(f"{file}, line 1: the file declares {count} lines, but {len(lines)} follow.")
    return lines
