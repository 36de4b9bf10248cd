import bz2
import gzip
import io
import lzma
import pickle
import zipfile

import pandas as pd
import pytest

from pykeen_itoe_unibi import GraphFiles, read_triples
from pykeen_itoe_unibi.data.reader import read_table

TRIPLES = [["007", "likes", "NA"], ["NA", "likes", "zoë"], ["zoë", "owns", "7"]]
TEXT = "".join("\t".join(row) + "\n" for row in TRIPLES).encode()
FRAME = pd.DataFrame(TRIPLES, columns=["head", "relation", "tail"])
XSD = "http://www.w3.org/2001/XMLSchema#"
RDF_XML = """<?xml version="1.0"?>{}
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:x="x:">
<rdf:Description rdf:about="x:a"><x:p><rdf:Description><x:q xml:lang="EN">{}</x:q></rdf:Description></x:p>
<x:p rdf:nodeID="b1"/></rdf:Description></rdf:RDF>"""


def create_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def create_workbook(**sheets):
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, startrow=2)
    return buffer.getvalue()


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_content


BINARY_FILES = {
    "g.tsv.gz": gzip.compress(TEXT),
    "g.tsv.bz2": bz2.compress(TEXT),
    "g.XZ": lzma.compress(TEXT),
    "g.zip": create_zip({"data/g.tsv": TEXT, "__MACOSX/._g.tsv": b"\0"}),
    "g.parquet": FRAME.to_parquet(),
    "g.xlsx": create_workbook(empty=pd.DataFrame(), notes=pd.DataFrame(index=["Read me"]), graph=FRAME),
}


@pytest.mark.parametrize("name", BINARY_FILES)
def test_each_format_is_read_and_is_rejected_if_truncated(name, write_file):
    assert read_triples(write_file(name, BINARY_FILES[name])).tolist() == TRIPLES
    assert sorted(GraphFiles(write_file(name, BINARY_FILES[name])).entity_to_id) == ["007", "7", "NA", "zoë"]
    with pytest.raises(ValueError, match=f"{name}.*corrupt"):
        read_triples(write_file(name, BINARY_FILES[name][:-30]))


def test_number_formatting_is_independent_of_column_dtype(write_file):
    frame = pd.DataFrame({"head": [1, 2, 3], "relation": "r", "tail": [2.0, 1.5, None]})
    for source in (
        frame,
        write_file("g.parquet", frame.to_parquet()),
        write_file("g.xlsx", create_workbook(graph=frame)),
    ):
        assert read_triples(source, skip_blank=True).tolist() == [["1", "r", "2"], ["2", "r", "1.5"]]
    assert read_table(source, skip_blank=True).lines.tolist() == [4, 5]


INVALID_FILES = [
    ("g.jsonl", '["a", "r", "b"]\n', "unknown format"),
    ("g.txt", '{"h": "a", "r": "r", "t": "b"}\n', "unknown format"),
    ("g.tar.gz", gzip.compress(TEXT), "unknown format"),
    ("g.tsv", gzip.compress(TEXT), "unknown format"),
    ("g.csv", BINARY_FILES["g.xlsx"], "unknown format"),
    ("g.bin", pickle.dumps(TRIPLES), "unknown format"),
    ("g.zip", create_zip({"a.tsv": TEXT, "b.tsv": TEXT}), "contains a.tsv, b.tsv"),
    ("g.xlsx", create_workbook(a=FRAME, b=FRAME), r"several sheets \(a, b\)"),
    ("g.xml", '<graphml xmlns="x:"><node/></graphml>', "not RDF/XML"),
    ("g.rdf", RDF_XML.format("", "a").removesuffix("</rdf:RDF>"), "not RDF/XML"),
    ("g.ttl", "<a> <p> <b> .\n<a> x:p <b> .", "not Turtle.*line 2"),
    ("train2id.txt", "2\n0 1 0\n", "declares 2 lines"),
]


@pytest.mark.parametrize("name, content, cause", INVALID_FILES, ids=[x[0] for x in INVALID_FILES])
def test_unreadable_file_reports_the_cause(name, content, cause, write_file):
    with pytest.raises(ValueError, match=cause):
        read_triples(write_file(name, content))


@pytest.mark.parametrize("name", ["g.nt", "g.tsv", "g.ttl"])
def test_ntriples_syntax_variants_and_canonical_literals(name, write_file):
    forms = {
        "<x:a>\t<x:p>\t<x:\\u00e9> .": ["x:a", "x:p", "x:é"],
        "_:1é<x:p>_:b.c.#comment": ["_:1é", "x:p", "_:b.c"],
        '  <x:a> <x:p> "\\u00E9"@EN-gb .': ["x:a", "x:p", '"é"@en-gb'],
        '<x:a><x:p>"é"@en-GB.': ["x:a", "x:p", '"é"@en-gb'],
        f'<x:a> <x:p> "a\tb"^^<{XSD}string> .': ["x:a", "x:p", '"a\\tb"'],
        '<x:a> <x:p> "a\\tb" .': ["x:a", "x:p", '"a\\tb"'],
        f'<x:a> <x:p> "007"^^<{XSD}integer> .': ["x:a", "x:p", f'"007"^^<{XSD}integer>'],
    }
    assert read_triples(write_file(name, "# note\r\n\r\n" + "\r\n".join(forms))).tolist() == list(forms.values())


def test_blank_node_labels_are_deterministic(write_file):
    turtle = write_file("g.ttl", '@prefix x: <x:> . x:a x:p [ x:q "é"@en ], _:b1 .')
    expected = [["_:g#1", "x:q", '"é"@en'], ["x:a", "x:p", "_:b1"], ["x:a", "x:p", "_:g#1"]]
    for path in (turtle, write_file("g.rdf", RDF_XML.format("", "é"))):
        assert sorted(read_triples(path).tolist()) == expected


def test_external_xml_entities_are_not_resolved(write_file):
    entity = f'<!DOCTYPE rdf:RDF [<!ENTITY other SYSTEM "{write_file("other.txt", "text").as_uri()}">]>'
    with pytest.raises(ValueError, match="not RDF/XML"):
        read_triples(write_file("g.rdf", RDF_XML.format(entity, "&other;")))


SPLITS = ("a\tr\tb\nb b\ts\ta\n", "b\tr\ta\n", "a\ts\tb b\n")
OPENKE = {
    "entity2id.txt": "3\nb b\t0\na\t2\nb 1\n",
    "relation2id.txt": "2\ns\t0\nr\t1\n",
    "train2id.txt": "2\n2 1 1\n0 2 0\n",
    "test2id.txt": "1\n1\t2\t1\n",
    "valid2id.txt": "1\n2 0 0\n",
    "test2id_all.txt": "",
}


def name_splits(*names, **extra_files):
    return dict(zip(names, SPLITS, strict=True)) | extra_files


def assert_splits(dataset):
    splits = (dataset.training, dataset.testing, dataset.validation)
    assert tuple("".join("\t".join(row) + "\n" for row in x.triples) for x in splits) == SPLITS


@pytest.mark.parametrize(
    "files",
    [
        OPENKE,
        name_splits("train.tsv", "test_set.tsv", "ValidationSet.tsv"),
        name_splits("wn18-train.txt", "wn18-test.txt", "wn18-dev.txt", latest="", devices="") | {"train.py": ""},
        name_splits("train.txt", "test.txt", "valid.txt", test_negatives="") | dict.fromkeys(OPENKE, ""),
    ],
)
def test_splits_are_read_from_a_directory_or_archive(files, write_file, tmp_path):
    for name, content in files.items():
        write_file(name, content)
    assert_splits(GraphFiles(tmp_path))
    assert_splits(
        GraphFiles(write_file("all.zip", create_zip({f"graph/{name}": text for name, text in files.items()})))
    )


def test_ambiguous_split_file_is_rejected(write_file, tmp_path):
    for name, content in name_splits("train.tsv", "test_hard.tsv", "valid.tsv").items():
        write_file(name, content)
    with pytest.raises(ValueError, match="test_hard.tsv may contain.*rename it to test.tsv;"):
        GraphFiles(tmp_path)
    (tmp_path / "test_hard.tsv").rename(tmp_path / "test.tsv")
    assert_splits(GraphFiles(tmp_path))
