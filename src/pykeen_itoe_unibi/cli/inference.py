"""The commands that query a stored model."""

import json
from pathlib import Path
from typing import Any

import click

import pykeen_itoe_unibi as api

from . import options
from .options import INPUT_FILE, OUTPUT_DIRECTORY, OUTPUT_FILE, POSITIVE_INT
lazy from ..data.lists import read_labels, read_names
lazy from ..data.reader import read_table
lazy from ..workflows.tables import write_tables


def _load_predictor(directory: Path, device: str | None, names: Path | None, encoding: str = "utf-8") -> api.Predictor:
    display_names = read_names(names, encoding) if names else None
    return api.Predictor(api.load(directory, device or "cpu"), display_names)


def _read_targets(predictor: api.Predictor, file: Path | None, encoding: str = "utf-8") -> list[str] | None:
    """Read the entity or relation labels in the file of ``--targets``, if one is given."""
    kinds = predictor.model.graph.vocabularies[:2]
    return read_labels(file, lambda label: any(x.find_ids([label])[0] >= 0 for x in kinds), encoding) if file else None


@options.model_command
@click.option("--head")
@click.option("--relation", "relations", multiple=True, help="Repeat it for a multi-hop query. '^R' is R's inverse.")
@click.option("--tail")
@click.option("--queries", type=INPUT_FILE, help="Triples with ? or a blank to predict, or heads and relations.")
@click.option("--triples", type=INPUT_FILE, help="Triples to score. The output keeps their order.")
@click.option("-k", type=POSITIVE_INT, default=10, show_default=True, help="The number of answers per query.")
@click.option("--include-known", is_flag=True, help="Do not filter out triples that are already in the graph.")
@options.candidate_filter
@options.table_output
@options.reading
def predict(
    directory: Path,
    head: str | None,
    relations: tuple[str, ...],
    tail: str | None,
    queries: Path | None,
    triples: Path | None,
    targets: Path | None,
    names: Path | None,
    xlsx: Path | None,
    device: str | None,
    reading: dict[str, Any],
    **kwargs: Any,
) -> None:
    """Print, as TSV, the top-k answers for whichever of --head, --relation and --tail is omitted."""
    part_count, file = 3 - (head, relations or None, tail).count(None), queries or triples
    if (part_count > 0) + bool(queries) + bool(triples) != 1 or part_count == 1:
        raise click.UsageError("Give two or three of --head, --relation and --tail, or --queries, or --triples.")
    is_scoring = triples or (part_count == 3 and len(relations) == 1)
    if is_scoring and (targets or kwargs["like"]):
        raise click.UsageError("--targets and --like filter candidate answers, and do not apply to complete triples.")
    rows = read_table(file, queries=bool(queries), **reading) if file else None
    labels, lines = ([(head, *relations, tail)], None) if rows is None else (rows.labels, rows.lines.tolist())
    predictor = _load_predictor(directory, device, names, reading["encoding"])
    kwargs["targets"] = _read_targets(predictor, targets, reading["encoding"])
    if is_scoring:
        write_tables([predictor.score_triples(labels, lines)], xlsx)
    elif queries:
        write_tables(predictor.stream(labels, lines=lines, **kwargs), xlsx)
    else:
        write_tables([predictor.predict(head, relations or None, tail, **kwargs)], xlsx)


@options.model_command
@click.option("--relation", help="[default: all]")
@click.option("-k", type=POSITIVE_INT, default=200, show_default=True, help="The number of triples.")
@click.option("--reasons", is_flag=True, help="Add each triple's strongest path and its rule.")
@click.option("--most-queries", type=POSITIVE_INT, help="Search only a random sample of this many queries.")
@options.candidate_filter
@options.table_output
def discover(
    directory: Path, targets: Path | None, names: Path | None, xlsx: Path | None, device: str | None, **kwargs: Any
) -> None:
    """Print, as TSV, the most probable missing triples. --targets and --like match the head or the tail."""
    predictor = _load_predictor(directory, device, names)
    write_tables([predictor.discover(targets=_read_targets(predictor, targets), **kwargs)], xlsx)


@options.model_command
@click.option("--head", required=True)
@click.option("--relation", required=True)
@click.option("--tail", required=True)
@click.option("-k", type=POSITIVE_INT, default=5, show_default=True, help="The number of paths and of similar triples.")
@options.table_output
def explain(directory: Path, names: Path | None, xlsx: Path | None, device: str | None, **kwargs: Any) -> None:
    """Print, as TSV, the paths and the similar triples that explain a triple's probability."""
    write_tables([_load_predictor(directory, device, names).explain(**kwargs)], xlsx)


@options.cpu_model_command
@click.option("--relation", help="[default: all]")
@options.table_output
def rules(directory: Path, relation: str | None, names: Path | None, xlsx: Path | None) -> None:
    """Print, as TSV, the rules that were mined from the graph."""
    write_tables([_load_predictor(directory, "cpu", names).rules(relation)], xlsx)


@options.model_command
@click.argument("file", type=INPUT_FILE)
@click.option("--by", type=click.Choice(["relation", "class"]), help="Print TSV with one row per relation or class.")
@click.option("--include-trained", is_flag=True, help="Also rank triples that the model was trained on.")
@options.reading
def evaluate(
    directory: Path, file: Path, by: str | None, include_trained: bool, device: str | None, reading: dict[str, Any]
) -> None:
    """Print the filtered metrics of the triples in FILE, as JSON."""
    model, triples = api.load(directory, device or "cpu"), api.read_triples(file, **reading)
    ranks = api.rank_triples(model, triples, include_trained=include_trained)
    metrics = api.summarise(ranks)
    notes = {
        "triples_with_unknown_labels": "have unknown labels, and are skipped",
        "triples_trained_on": "were trained on" + ("" if include_trained else "; --include-trained ranks them too"),
        "triples_with_untrained_labels": "have a label without training triples, and are ranked anyway",
    }
    for key, note in notes.items():
        click.echo(f"{metrics[key]:,} of {len(triples):,} triples {note}.", err=True)
    if not metrics["triples_ranked"]:
        raise click.ClickException(f"No triple in {file} can be ranked.")
    if by:
        write_tables([api.summarise_by(ranks, by)])
    else:
        click.echo(json.dumps(metrics, indent=2))


@options.cpu_model_command
@click.option("-o", "--output", type=OUTPUT_DIRECTORY, help="[default: DIR/export]")
@click.option("--queries", type=INPUT_FILE, help="Also write a vector for each of these queries.")
@options.reading
def export(directory: Path, output: Path | None, queries: Path | None, reading: dict[str, Any]) -> None:
    """Write labelled embeddings, and vectors for an inner-product index."""
    output = output or (directory if directory.is_dir() else directory.parent) / "export"
    for path in api.export(api.load(directory), output, queries and api.read_queries(queries, **reading)):
        click.echo(path)


@options.cpu_model_command
@click.option("-o", "--output", type=OUTPUT_FILE, help="[default: DIR/report.html]")
@options.names
def report(directory: Path, output: Path | None, names: Path | None) -> None:
    """Write a self-contained HTML report with the model's metrics, discoveries and their explanations."""
    click.echo(api.report(directory, output, names))


COMMANDS = (predict, discover, explain, rules, evaluate, export, report)
