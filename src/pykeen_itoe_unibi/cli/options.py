"""Parameter types and options that several commands share."""

from collections.abc import Callable
from functools import reduce, wraps
from pathlib import Path
from typing import Any

import click

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
OUTPUT_DIRECTORY = click.Path(file_okay=False, path_type=Path)
POSITIVE_INT = click.IntRange(min=1)
POSITIVE_FLOAT = click.FloatRange(min=0, min_open=True)


def _compose_decorators(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return one decorator that is equivalent to stacking ``decorators`` from top to bottom."""
    return lambda function: reduce(lambda decorated, decorator: decorator(decorated), reversed(decorators), function)


def _group_reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Pass the options of ``read_triples`` to ``command`` as one dict, named ``reading``."""

    @wraps(command)
    def call_command(**kwargs: Any) -> None:
        reading = {key: kwargs.pop(key) for key in ("columns", "encoding", "delimiter", "skip_blank", "header")}
        command(reading=reading, **kwargs)

    return call_command


_directory = click.argument("directory", metavar="DIR", type=click.Path(exists=True, path_type=Path))
seed = click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
device = click.option("--device", help="A torch device, such as cpu or cuda. Training uses a GPU if one is available.")
#: These declare a command on the stored model in DIR, with and without ``--device``.
model_command = _compose_decorators(click.command(), _directory, device)
cpu_model_command = _compose_decorators(click.command(), _directory)
reading = _compose_decorators(
    click.option("--columns", help="The head, relation and tail columns, by name or 1-based index, such as 1,3,2."),
    click.option("--header/--no-header", default=None, help="Whether the first row is a header.  [default: detect]"),
    click.option("--skip-blank", is_flag=True, help="Skip and count rows with a blank head, relation or tail."),
    click.option("--encoding", default="utf-8", show_default=True),
    click.option("--delimiter", help="The field delimiter.  [default: detect a tab, comma or semicolon]"),
    _group_reading_options,
)
names = click.option("--names", type=INPUT_FILE, help="A file of labels and display names, shown beside the labels.")
negatives = click.option("--negatives", type=INPUT_FILE, help="Known false triples, to calibrate the probabilities.")
candidate_filter = _compose_decorators(
    click.option("--targets", type=INPUT_FILE, help="Restrict the candidates to these labels, one per line."),
    click.option("--like", help="A glob pattern that candidates must match, such as 'Compound*'."),
)
table_output = _compose_decorators(names, click.option("--xlsx", type=OUTPUT_FILE, help="Write a spreadsheet instead."))
