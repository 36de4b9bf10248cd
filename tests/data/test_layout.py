"""An ambiguous table is rejected with its cause, and explicit options resolve it."""

import logging
import random
import re

import pandas as pd
import pytest
from pykeen.datasets import UMLS, Kinships, Nations

from pykeen_itoe_unibi import GraphFiles, read_queries, read_triples
from pykeen_itoe_unibi.data.reader import read_table

rng = random.Random(0)
IDS = [(rng.randrange(40), rng.randrange(3), rng.randrange(40)) for _ in range(150)]
TRIPLES = [[f"e{h}", ("owns", "likes", "sees")[r], f"e{t}"] for h, r, t in IDS]
EDGES = [[h, "linked_to", t] for h, _, t in TRIPLES]
ID_TRIPLES = [list(map(str, x)) for x in IDS]
BIPARTITE = [[f"user{h}", r, f"film{t}"] for h, r, t in TRIPLES]


def format_table(template, triples=TRIPLES):
    rows = (template.format(h=h, r=r, t=t, i=i + 1, w=i % 4) for i, (h, r, t) in enumerate(triples))
    return "".join(row + "\n" for row in rows)


def get_error_message(source, **options):
    with pytest.raises(ValueError) as error:
        read_triples(source, **options)
    return str(error.value)


@pytest.fixture
def write_file(tmp_path):
    def write_content(content):
        (tmp_path / "graph.txt").write_text(content)
        return tmp_path / "graph.txt"

    return write_content


EXTRA, UNKNOWN, NO_RELATION = "column . is unexpected", "may be a header", "no column names a relation"
THIRD, SECOND = "third column looks like the relation or a weight", "second column looks like weights or times"
ID_EDGES = [[h, "linked_to", t] for h, _, t in ID_TRIPLES]
#: The header, the row template, the cause in the error, the columns that resolve it, and the expected triples.
AMBIGUOUS = {
    "provenance": ("head,relation,tail,source", "{h},{r},{t},survey", EXTRA, "head,relation,tail", TRIPLES),
    "kgx": ("id,subject,relation,object,predicate", "x{i},{h},RO:1,{t},{r}", EXTRA, "2,5,4", TRIPLES),
    "gephi": ("Source,Target,Type,Label", "{h},{t},Directed,{r}", EXTRA, "Source,Label,Target", TRIPLES),
    "negation": ("head,relation,tail,negated", "{h},{r},{t},{w}", EXTRA, "1,2,3", TRIPLES),
    "types": ("head_type,head_name,relation,tail_type,tail_name", "a,{h},{r},b,{t}", EXTRA, "2,3,5", TRIPLES),
    "spaces": (
        "Source Node,Target Node,Weight,Kind",
        "{h},{t},{w},{r}",
        EXTRA,
        "Source Node,Kind,Target Node",
        TRIPLES,
    ),
    "punctuation": ("head\ttail\tkind, $of\tnote", "{h}\t{t}\t{r}\tok", EXTRA, "1,3,2", TRIPLES),
    "row names of R": ("head,tail,relation", "{i},{h},{t},{r}", EXTRA, "2,4,3", TRIPLES),
    "unknown names": ("who,does,what", "{h},{r},{t}", UNKNOWN, "who,does,what", TRIPLES),
    "unknown order": ("who,what,does", "{h},{t},{r}", UNKNOWN, "who,does,what", TRIPLES),
    "unknown below a title": ("My graph\nwho,what,does", "{h},{t},{r}", UNKNOWN, "who,does,what", TRIPLES),
    "unknown and a label": ("e1,does,what", "{h},{r},{t}", UNKNOWN, "e1,does,what", TRIPLES),
    "unknown and wide": ("link,i,x,x_kind,y,y_kind", "{r},{i},{h},a,{t},a", UNKNOWN, "x,link,y", TRIPLES),
    "order": ("", "{h},{t},{r}", THIRD, "1,3,2", TRIPLES),
    "order and note": ("", "{h},{t},{r},ok", EXTRA, "1,3,2", TRIPLES),
    "order of IDs": ("", "{h},{t},{r}", THIRD, "1,3,2", ID_TRIPLES),
    "order of bipartite": ("", "{h},{t},{r}", THIRD, "1,3,2", BIPARTITE),
    "relation first": ("", "{r},{h},{t}", "first column looks like the relation", "2,1,3", TRIPLES),
    "index": ("", "{i},{h},{r},{t}", EXTRA, "2,3,4", TRIPLES),
    "time": ("", "{h},{r},{t},2020-01-0{w}", EXTRA, "1,2,3", TRIPLES),
    "weight before relation": ("", "{h},{t},0.{w},{r}", EXTRA, "1,4,2", TRIPLES),
    "named weights": ("Source,Target,Weight", "{h},{t},{w}", NO_RELATION, "Source,Target", EDGES),
    "named IDs": ("edge_id,source,target", "x{i},{h},{t}", NO_RELATION, "source,target", EDGES),
    "weights and times": ("from,to,rating,when", "{h},{t},{w},2020-01-0{w}", EXTRA, "from,to", EDGES),
    "counts": ("", "{h},{t},{w}", THIRD, "1,2", EDGES),
    "weights": ("", "{h},{t},0.{i}", THIRD, "1,2", EDGES),
    "weights between": ("", "{h},0.{i},{t}", SECOND, "1,3", EDGES),
    "times between": ("", "{h},2020-01-01 10:0{w},{t}", SECOND, "1,3", EDGES),
    "Unix times": ("", "{h},{t},160000000{w}", THIRD, "1,2", ID_EDGES),
    "two columns": ("", "{h},{t}", "tail is missing from every row", "1,2", EDGES),
    "two named columns": ("target,source", "{t},{h}", "relation is missing from every row", "source,target", EDGES),
}


@pytest.mark.parametrize("header, template, cause, columns, expected", AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_ambiguous_table_requires_columns(header, template, cause, columns, expected, write_file):
    path = write_file(f"{header}\n{format_table(template, expected)}")
    message = get_error_message(path)
    assert re.search(rf"line \d: .*{cause}.*--columns HEAD,RELATION,TAIL", message)
    assert "use --columns" not in message
    assert read_triples(path, columns=columns).tolist() == expected


def test_error_suggests_known_names_if_the_extra_column_is_constant(write_file):
    path = write_file("head,tail,relation,note\n" + format_table("{h},{t},{r},ok"))
    message = get_error_message(path)
    head, relation, tail = TRIPLES[0]
    assert f"{[head, tail, relation, 'ok']}, and the header is ['head', 'tail', 'relation', 'note']" in message
    assert read_triples(path, columns=re.search(r"use --columns ([\w,]+)", message)[1]).tolist() == TRIPLES


@pytest.mark.parametrize(
    "header, template, expected, option, options",
    [
        ("", "{h},{r},{t}", [["who", "does", "what"], *TRIPLES], "--no-header", {"header": False}),
        ("", "{h},{r},{t}", [["start", "owns", "end"], *TRIPLES], "--no-header", {"header": False}),
        ("", "{h},{r},{t}", [[h, t, r] for h, r, t in TRIPLES], "--columns", {"columns": "1,2,3"}),
        ("", "{h},{r},{t}", [[h, f"1.{r}", t] for h, r, t in ID_TRIPLES], "--columns", {"columns": "1,2,3"}),
        (
            "source,target,kind\n",
            "{h},{t},{r}",
            [[f"e{h}", r, f"e{t}"] for h, r, t in ID_TRIPLES],
            "--columns",
            {"columns": "1,3,2"},
        ),
        ("e1,,e2\n", "{h},{r},{t}\ne1,owns", TRIPLES, "--skip-blank", {"skip_blank": True}),
    ],
)
def test_option_in_the_error_overrides_the_check(header, template, expected, option, options, write_file):
    path = write_file(header + format_table(template, expected))
    assert option in get_error_message(path)
    assert read_triples(path, **options).tolist() == expected


def test_numbered_columns_never_turn_a_header_into_a_triple(write_file):
    for header, template in [
        ("tail,head,relation,source", "{t},{h},{r},x"),
        ("b,a,relation", "{t},{h},{r}"),
        ("b,a,kind,rank", "{t},{h},{r},{i}"),
        ("0,1,2", "{t},{h},{r}"),
    ]:
        assert read_triples(write_file(f"{header}\n{format_table(template)}"), columns="2,3,1").tolist() == TRIPLES
    path = write_file("what,who,does\n" + format_table("{t},{h},{r}"))
    assert "--no-header, or --header" in get_error_message(path, columns="2,3,1")
    assert read_triples(path, columns="2,3,1", header=True).tolist() == TRIPLES
    assert read_triples(path, columns="2,3,1", header=False).tolist() == [["who", "does", "what"], *TRIPLES]


def test_named_columns_reject_rows_that_are_wider_than_the_header(write_file):
    path = write_file("head,relation,tail\n" + format_table("{i},{h},{r},{t}"))
    assert "line 2: column 4 is unexpected" in get_error_message(path, columns="head,relation,tail")
    assert read_triples(path, columns="2,3,4").tolist() == TRIPLES


def test_unknown_dataframe_names_and_delimiters_require_options(write_file):
    frame = pd.DataFrame(TRIPLES, columns=["who", "does", "what"])[["who", "what", "does"]]
    assert "the header is ['who', 'what', 'does']. Select with --columns" in get_error_message(frame)
    assert read_triples(frame, columns="who,does,what").tolist() == TRIPLES
    path = write_file(format_table("{h} {r} {t}"))
    assert "--delimiter space" in get_error_message(path)
    assert read_triples(path, delimiter="space").tolist() == TRIPLES


def test_query_column_with_an_alias_is_not_assigned_by_position():
    with pytest.raises(ValueError, match="column 1 is unexpected"):
        read_queries(pd.DataFrame([["owns", "e1"]], columns=["relation", "item"]))


@pytest.mark.parametrize("header, template", [("head,tail,label", "{h},{t},{r}"), (",0,1,2", "{i},{h},{r},{t}")])
def test_header_is_detected_even_if_its_names_are_labels(header, template, write_file):
    triples = [["tail", "owns", "head"], ["1", "owns", "tail"], *TRIPLES]
    assert read_triples(write_file(f"{header}\n{format_table(template, triples)}")).tolist() == triples


@pytest.mark.parametrize("dataset", [Nations, UMLS, Kinships])
def test_real_graphs_and_their_subsets_are_accepted(dataset, write_file):
    graph = dataset().training
    for triples in (graph.triples, graph.mapped_triples.numpy().astype(str)):
        subsets = [triples, triples[:3], triples[::100], *(triples[triples[:, i] == triples[50, i]] for i in range(3))]
        for subset in subsets:
            assert read_triples(write_file(format_table("{h}\t{r}\t{t}", subset))).tolist() == subset.tolist()


def test_skipped_rows_are_logged_and_line_numbers_are_kept(write_file, caplog, monkeypatch):
    path = write_file("head,relation,tail\n\na,r,b\na,,\nb,r,c\n,r,a\n")
    logger = logging.getLogger("pykeen_itoe_unibi.data")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])  # the package's logger may not propagate
    with caplog.at_level(logging.INFO, logger.name):
        triples = read_table(path, skip_blank=True)
    assert "graph.txt: line 1 is the header." in caplog.text and "skipped 2 rows" in caplog.text
    assert triples.labels.tolist() == [["a", "r", "b"], ["b", "r", "c"]]
    assert triples.lines.tolist() == [3, 5]
    assert GraphFiles(path, skip_blank=True).training.num_triples == 2
    path = write_file("a,r,?\n\na,,\n,r,a\n")
    with pytest.raises(ValueError, match="line 3.*--skip-blank"):
        read_queries(path)
    assert read_queries(path, skip_blank=True).tolist() == [["a", "r", None], [None, "r", "a"]]
    assert read_table(path, skip_blank=True, queries=True).lines.tolist() == [1, 4]
    with pytest.raises(ValueError, match="line 1: a query has exactly one"):
        read_queries(write_file("a,r,b\n"), skip_blank=True)
