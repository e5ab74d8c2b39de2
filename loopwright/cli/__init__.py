"""The `loopwright` command. Each subcommand is a function, whose docstring is its help text.

The subcommands import the compiler only when they run, so that `--help` is quick.
"""

from __future__ import annotations

import io
import sys
import warnings
from typing import Annotated

import typer

from loopwright.cli import calibrating, exporting, info, logs, models, tuning
from loopwright.errors import LoopwrightError
from loopwright.version import __version__

__all__ = ["main"]

_app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_app.command()(tuning.tune)
_app.command()(exporting.export)
_app.command()(models.compile)
_app.command()(models.run)
_app.command()(logs.report)
_app.command()(calibrating.calibrate)
_app.command()(info.info)
_app.add_typer(logs.app, name="log")


@_app.callback(invoke_without_command=True)
def _start(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Loopwright: a tensor expression and scheduling compiler."""
    if version:
        print(__version__)
        raise typer.Exit


def main() -> None:
    """Runs the command in `sys.argv`. A `LoopwrightError` becomes a message and exit status 1."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may be in any script
    try:
        _app(prog_name="loopwright")
    except LoopwrightError as error:
        sys.exit(f"error: {error}")
    except OSError as error:  # such as a full disk behind the standard output
        sys.exit(f"error: {error.strerror or error}.")
