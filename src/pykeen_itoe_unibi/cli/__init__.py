"""The ``itoe-unibi`` command-line interface.

Help and usage errors must not import torch, NumPy or pandas, so this package imports everything numerical lazily.
"""

import logging
import os
import sys
from typing import Any

import click

from . import inference, training


class _ErrorHandlingGroup(click.Group):
    """A command group that prints expected exceptions as one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # e.g. piped into `head`; the redirection keeps the flush at exit from failing too
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except click.exceptions.Exit, click.Abort:  # subclasses of RuntimeError
            raise
        except (ValueError, OSError, RuntimeError, ImportError, MemoryError) as error:
            raise click.ClickException(str(error) or type(error).__name__) from error


@click.group(cls=_ErrorHandlingGroup, commands=[*training.COMMANDS, *inference.COMMANDS])
@click.version_option(package_name="pykeen_itoe_unibi")
def main() -> None:
    """Train and query link prediction models, such as ItôE and UniBi, on your own triples."""
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    root_handler = logging.StreamHandler()
    root_handler.setLevel(logging.ERROR)  # PyKEEN is verbose at lower levels
    logging.basicConfig(handlers=[root_handler])
    logger = logging.getLogger("pykeen_itoe_unibi")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
