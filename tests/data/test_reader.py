import gzip

import pandas as pd
import pytest
from pykeen.triples import TriplesFactory

from pykeen_itoe_unibi import read_queries, read_triples

TRIPLES = [["zoë", "likes", "max"], ["max", "likes", "ivy"], ["ivy", "lives in", "oslo"], ["zoë", "lives in", "oslo"]]


def format_lines(template="{}\t{}\t{}", end="\n"):
    return "".join(template.format(*triple, i=i) + end for i, triple in enumerate(TRIPLES))


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="graph.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_content


@pytest.mark.parametrize(
    "content",
    [
        format_lines(),
        format_lines(end="\r"),
        format_lines().replace("ë", "e\u0308", 1),
        "# people\n" + format_lines(" {}\t{}\u00a0\t{}\t", "\n\t\t\n"),
        format_lines('"{}"\t"{}"\t"{}"'),
        format_lines("{},{},{}"),
        format_lines(",{},{},{}"),
        "sep=;\n" + format_lines("{};{};{}"),
        "\ufeffSubject;Predicate;Object\r\n" + format_lines("{};{};{}", "\r\n") + ";;\r\n",
        "My graph, 2027,\n,,\nsource,relation,target\n" + format_lines('{}, "{}", {}'),
        ",head,relation,tail\n" + format_lines("{i},{},{},{}"),
        "tail_id\thead_id\tkind of link\n" + format_lines("{2}\t{0}\t{1}"),
        "head,relation,tail\n" + format_lines("{},{},{}").replace("\nivy", "\n\ufeffhead,relation,tail\nivy"),
    ],
)
def test_formatting_variants_give_the_same_triples(content, write_file):
    assert read_triples(write_file(content)).tolist() == TRIPLES


def test_gzip_options_and_dataframes(write_file):
    frame = pd.DataFrame(TRIPLES, columns=["who", "does", "what"])
    for triples in (
        read_triples(write_file(gzip.compress(format_lines().encode()), "graph.tsv.gz")),
        read_triples(write_file(format_lines().encode("utf-16")), encoding="utf-16"),
        read_triples(write_file(format_lines("{}|{}|{}")), delimiter="|"),
        read_triples(write_file(format_lines("{i}\t{2}\t{1}\t{0}")), columns="4,3,2"),
        read_triples(
            write_file("what,who,does,note\n" + format_lines("{2},{0},{1},x")), columns=["who", "does", "what"]
        ),
        read_triples(pd.DataFrame(TRIPLES)),
        read_triples(frame, columns="who,does,what"),
        read_triples(frame, columns="1,2,3"),
        read_triples(frame.set_axis(["head", "relation", "tail"], axis=1).iloc[:, ::-1]),
    ):
        assert triples.tolist() == TRIPLES
    assert TriplesFactory.from_labeled_triples(triples).num_triples == 4


@pytest.mark.parametrize(
    "triples",
    [
        [["NA", "r", "null"], ["007", "r", "7"], ["1e5", "r_inverse", "None"], ["=1+1", "r", "<b>"]],
        [["a", "said", '"hi'], ["a", "r", "b"], ["b", "has", '7" disc']],
        [["a", "sang", '"Heroes"'], ["a, b", "r", "c; d"]],
        [["source", "type", "river"], ["rhine", "type", "river"], ["rhine", "has", "source"]],
    ],
)
def test_labels_are_not_converted(triples, write_file):
    assert read_triples(write_file("".join("\t".join(row) + "\n" for row in triples))).tolist() == triples


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_quoted_cells(delimiter, write_file):
    triples = [["Lee, Max", "r", 'the "Oak"'], ["a;b", "r", "c"]]
    text = pd.DataFrame(triples, columns=["head", "relation", "tail"]).to_csv(sep=delimiter, index=False)
    assert read_triples(write_file(text)).tolist() == triples


def test_ntriples(write_file):
    text = '# note\n<http://x/a> <http://x/p> _:b1 .\n\n_:b1 <http://x/p> "007"@en . # comment\n'
    expected = [["http://x/a", "http://x/p", "_:b1"], ["_:b1", "http://x/p", '"007"@en']]
    assert read_triples(write_file(text, "graph.nt")).tolist() == expected
    with pytest.raises(ValueError, match="line 5: not an N-Triples"):
        read_triples(write_file(text + "<http://x/a> invalid .\n", "graph.nt"))


@pytest.mark.parametrize(
    "content, cause",
    [
        ("", "contains no triples"),
        ("head,relation,tail\n", "contains no triples"),
        ("a\tr\tb\nb\tr\n", "line 2: the tail is missing"),
        ("a\tr\n" + format_lines(), "line 1: the tail is missing"),
        (format_lines("{}\t{}\t{}\t-1"), "line 1: column 4 is unexpected.*--columns"),
        ("head,relation,tail,true\na,r,b,0\n", "line 2: column 4 is unexpected.*--columns"),
        ("who,does,what\n" + format_lines("{},{},{}"), "line 1.*may be a header.*--columns"),
        ('a,r,b\na,r,"b\nc,r,d"\n', "line 2: a quote"),
        ('a,r,"b\nc,r,d\n', "line 1: a quote"),
        ("a\t\tb\nb\tr\t\n", r"line 1: the relation is missing\.$"),
        (
            format_lines("{},{},{}") + "Lee, Max,likes,ivy\n",
            "line 5.*a label may contain the delimiter.*'Lee', 'Max', 'likes'",
        ),
        ("a\tr\tb\n\0\0\0", "line 2: a NUL"),
        ("a r b\n", "line 1.*--delimiter"),
        ("a,x;r;b,y\n", "--delimiter"),
        (b"a\tr\tb\n\xe9\tr\tb\n", "line 2.*--encoding"),
        (format_lines().encode("utf-16-le"), "line 1.*--encoding"),
        pytest.param("a\tr\tb\n" + "x" * 200_000, "line 2.*limit", id="long"),
    ],
)
def test_invalid_or_ambiguous_file_reports_line_and_cause(content, cause, write_file):
    with pytest.raises(ValueError, match=f"graph.txt.*{cause}"):
        read_triples(write_file(content))


@pytest.mark.parametrize(
    "content, expected",
    [
        ("a\tr\n", [["a", "r", None]]),
        ("relation,tail\nr,b\n", [[None, "r", "b"]]),
        ("\t0\t1\n", [[None, "0", "1"]]),
        ("tail,head,kind\n?,a,r\n", [["a", "r", None]]),
        ("\tr\tb\n", [[None, "r", "b"]]),
        ("head,relation,tail\na,r,\n", [["a", "r", None]]),
        ("a\tr\t?\n?\tr\tb\na\t\tb\n", [["a", "r", None], [None, "r", "b"], ["a", None, "b"]]),
    ],
)
def test_queries(content, expected, write_file):
    assert read_queries(write_file(content)).tolist() == expected
