"""Generated Markdown tables. Each lies between ``<!-- name -->`` and ``<!-- end -->``, in the README or under docs/."""

import os
import platform
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from pykeen_itoe_unibi.utils.kernels import supports_bfloat16

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
type Rows = Iterator[dict[str, Any]]


def describe_hardware(device: str | None = None) -> str:
    """Describe the processor and the torch version. ``device`` defaults to the GPU if one is available."""
    if device == "cuda" or (device is None and torch.cuda.is_available()):
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    cpu_info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else []
    name = (names or [platform.processor()])[0]
    instructions = torch.backends.cpu.get_cpu_capability() + " and bfloat16" * supports_bfloat16(torch.device("cpu"))
    thread_count = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())
    return f"{name} with {instructions}, {thread_count} thread{'s' * (thread_count > 1)}, torch {torch.__version__}"


def format_markdown_table(rows: list[dict[str, Any]]) -> str:
    """Format ``rows`` as a Markdown table, without the columns that are empty in every row."""
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = [key for key in keys if any(row.get(key, "") != "" for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row.get(key, "") for key in columns] for row in rows)]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def select_sections(sections: Mapping[str, Callable[[], Rows]]) -> dict[str, Callable[[], Rows]]:
    """Return the sections that the command line names, or all if it has no arguments."""
    return {name: section for name, section in sections.items() if name in sys.argv or len(sys.argv) == 1}


def _compile_table_pattern(name: str) -> re.Pattern[str]:
    return re.compile(f"<!-- {re.escape(name)} -->.*?<!-- end -->", flags=re.DOTALL)


def find_page(name: str) -> Path:
    """Return the one Markdown page that has the marker of the table ``name``."""
    pages = [DOCS_DIRECTORY.parent / "README.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]
    matches = [page for page in pages for _ in _compile_table_pattern(name).finditer(page.read_text("utf-8"))]
    if len(matches) != 1:
        raise ValueError(f"Expected one <!-- {name} --> block, but found {len(matches)}: {list(map(str, matches))}.")
    return matches[0]


def publish(name: str, rows: Iterable[dict[str, Any]], note: str = "") -> None:
    """Print each row as it is computed, then replace the table ``name`` in its page, with ``note`` below it."""
    page, computed_rows = find_page(name), []
    for row in rows:
        print(*row.values(), sep=" | ", flush=True)
        computed_rows.append(row)
    block = f"<!-- {name} -->\n{format_markdown_table(computed_rows)}" + (f"\n{note}.\n" if note else "")
    text = _compile_table_pattern(name).sub(lambda _: f"{block}<!-- end -->", page.read_text("utf-8"))
    page.write_text(text, "utf-8")
