"""Sphinx configuration. The build is offline: ``sphinx-build -W docs docs/_build``."""

from importlib.metadata import version as get_version
from inspect import isfunction
from typing import Any

from sphinx.application import Sphinx

project = "pykeen_itoe_unibi"
release = get_version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx_click"]
exclude_patterns = ["_build"]
highlight_language = "none"
myst_heading_anchors = 3

add_module_names = False
autoclass_content = "both"
autodoc_inherit_docstrings = False
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"

html_theme = "furo"
html_show_copyright = False


def escape_asterisks(app: Sphinx, context: Any, lines: list[str]) -> None:
    """Keep a glob pattern in an option's plain-text help from being parsed as reST emphasis."""
    lines[:] = [line.replace("*", r"\*") for line in lines]


def include_public_functions(app: Sphinx, scope: str, name: str, member: Any, skip: bool, options: Any) -> bool:
    """List a module's public functions even if they lack a docstring."""
    return skip and not (scope == "module" and isfunction(member) and not member.__doc__ and name[0] != "_")


def setup(app: Sphinx) -> None:
    app.connect("sphinx-click-process-options", escape_asterisks)
    app.connect("autodoc-skip-member", include_public_functions)
