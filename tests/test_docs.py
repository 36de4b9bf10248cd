"""The README's and the manual's examples run, and their commands and links are valid."""

import re
import shlex
import shutil
from collections import Counter
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import click
import pytest

import pykeen_itoe_unibi
from pykeen_itoe_unibi.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if "_build" not in path.parts
}
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# A command ends with its line, its inline code span, a comment or the next command.
COMMAND_LINE = re.compile(r"(?<![\w.])itoe-unibi ([^`#&\n]+)")


def find_in_pages(pattern: str | re.Pattern[str]) -> list[str]:
    return [match.strip() for text in PAGES.values() for match in re.findall(pattern, text)]


@pytest.fixture(scope="module")
def cached_train(tmp_path_factory):
    """Return a ``train`` that runs once per distinct arguments, and copies that run's directory for repeated calls."""
    train, runs = pykeen_itoe_unibi.train, {}

    def train_or_copy(graph, directory, *args, **kwargs):
        if not isinstance(graph, str) or Path(graph).exists():  # only a dataset name identifies the same graph
            return train(graph, directory, *args, **kwargs)
        key = repr((graph, args, kwargs))
        if key not in runs:
            cache_directory = tmp_path_factory.mktemp("model")
            runs[key] = cache_directory, train(graph, cache_directory, *args, **kwargs)
        cache_directory, metrics = runs[key]
        shutil.copytree(cache_directory, directory)
        return deepcopy(metrics)

    return train_or_copy


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if PYTHON_BLOCK.search(text)])
def test_python_examples_run(page, cached_train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pykeen_itoe_unibi, "train", cached_train)
    text, namespace = PAGES[page], {"__name__": "__main__"}
    for block in PYTHON_BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # tracebacks then show the page's line numbers
        exec(compile(padding + block[1], ROOT / page, "exec"), namespace)


@pytest.mark.parametrize("command_line", sorted(set(find_in_pages(COMMAND_LINE))))
def test_command_line_parses(command_line, monkeypatch):
    monkeypatch.setattr(click.Path, "convert", lambda self, value, *_: value)  # paths such as DIR are placeholders
    name, *arguments = shlex.split(command_line)
    if name not in ("--help", "--version"):
        main.commands[name].make_context(name, arguments)


def test_mentioned_options_exist():
    options = {
        option
        for command in main.commands.values()
        for parameter in command.params
        for option in (*parameter.opts, *parameter.secondary_opts)
    }
    other_options = {"--help", "--nnodes", "--node-rank", "--master-addr"}  # Click's and torchrun's
    assert set(find_in_pages(r"`(--[a-z][a-z-]*)")) - options - other_options == set()


def test_mentioned_experiment_modules_exist():
    assert [name for name in set(find_in_pages(r"python -m (experiments[\w.]*\w)")) if not find_spec(name)] == []


def test_generated_table_markers_are_unique():
    counts = Counter(find_in_pages(r"(?m)^<!-- (.+) -->$"))
    assert counts.pop("end") == counts.total()
    assert [name for name, count in counts.items() if count > 1] == []


def test_readme_links_resolve():
    """Sphinx checks the manual's links, but does not read the README."""
    for page, anchor in re.findall(r"\]\((docs/[^)#]+)#?([^)]*)\)", PAGES["README.md"]):
        headings = re.findall(r"(?m)^#+ (.+)$", PAGES[page])
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], f"{page}#{anchor}"
