"""Parsing of RDF into rows of labels. The parser resolves no external references."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from xml.parsers import expat

lazy import pyoxigraph

from .table import Rows

_NODE = r"(?:<[^<>]*>|_:[^\s<]+)"
_STATEMENT = re.compile(rf'\s*{_NODE}\s*<[^<>]*>\s*(?:{_NODE}|".*"\S*)\s*\.\s*(?:#.*\s*)?')
#: The random identifier that the parser gives to an anonymous blank node.
_RANDOM_ID = re.compile("[0-9a-f]{20,32}")


def _has_content(line: str) -> bool:
    return line.lstrip()[:1] not in ("", "#")


def is_ntriples(lines: list[str]) -> bool:
    """Check whether text starts with an N-Triples statement, which could also be parsed as TSV with wrong labels."""
    return bool(_STATEMENT.fullmatch(next(filter(_has_content, lines), "")[:2000]))


def parse_ntriples(source: str, lines: Iterator[str]) -> Rows:
    """Parse N-Triples in batches, and yield each statement with its line number."""
    statements = ((number, line) for number, line in enumerate(lines, 1) if _has_content(line))
    while batch := dict(itertools.islice(statements, 10_000)):
        try:
            yield from zip(batch, _parse_statements("".join(batch.values()), "N_TRIPLES"), strict=True)
        except SyntaxError:
            for number, line in batch.items():  # the parser may report the following line, so parse each line alone
                try:
                    list(_parse_statements(line, "N_TRIPLES"))
                except SyntaxError as error:
                    cause = error.msg.partition(": ")[2]
                    raise ValueError(f"{source}, line {number}: not an N-Triples statement ({cause}).") from None
            raise


def parse_document(source: str, text: str, syntax: str, stem: str) -> Rows:
    """Parse Turtle or RDF/XML, and yield the statements numbered from 1.

    Anonymous blank nodes are numbered too, with the file's ``stem`` as a prefix so that those of two splits differ.
    """
    explicit_ids = set(_RANDOM_ID.findall(text))
    node_numbers: defaultdict[str, int] = defaultdict(itertools.count(1).__next__)

    def rename_blank_node(name: str) -> str:
        return f"{stem}#{node_numbers[name]}" if _RANDOM_ID.fullmatch(name) and name not in explicit_ids else name

    try:
        if syntax == "RDF/XML":
            text = re.sub(r"\A\s*<\?xml.*?\?>", "", text)  # the text is already decoded, so drop the declared encoding
            _validate_rdf_xml(text)
        yield from enumerate(_parse_statements(text, syntax.upper().replace("/", "_"), rename_blank_node), 1)
    except (SyntaxError, expat.ExpatError) as error:
        raise ValueError(f"{source} is not {syntax} ({error}).") from None


def _validate_rdf_xml(text: str) -> None:
    """Reject truncated documents and XML other than RDF, both of which the RDF parser accepts."""
    parser = expat.ParserCreate(namespace_separator="")

    def check_root(tag: str, attributes: dict[str, str]) -> None:
        if not any(name.startswith("http://www.w3.org/1999/02/22-rdf-syntax-ns#") for name in (tag, *attributes)):
            raise SyntaxError(f"its root is {tag}, not rdf:RDF")
        parser.StartElementHandler = None

    parser.StartElementHandler = check_root
    parser.Parse(text, True)


def _parse_statements(text: str, syntax: str, rename_blank_node: Callable[[str], str] = str) -> Iterator[list[str]]:
    def format_term(term: Any) -> str:
        if isinstance(term, pyoxigraph.NamedNode):
            return term.value
        # A literal keeps its canonical form with quotes, language and datatype, so "a"@en and "a"@de stay distinct.
        return f"_:{rename_blank_node(term.value)}" if isinstance(term, pyoxigraph.BlankNode) else str(term)

    # Lenient, since public dumps have IRIs that are relative or contain spaces.
    for quad in pyoxigraph.parse(text, getattr(pyoxigraph.RdfFormat, syntax), lenient=True):
        yield [format_term(quad.subject), quad.predicate.value, format_term(quad.object)]
