"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Option

Exact = Annotated[
    bool,
    Option(help="--no-exact allows Winograd, with which a large pixel spoils its neighbours."),
]
Library = Annotated[Path, Option("--output", "-o", help="The .so, .a or .o file to write.")]
ExportTarget = Annotated[
    str, Option(help='"llvm" is this CPU, and "llvm -mcpu=multi" any x86-64 one.')
]
LogToUse = Annotated[Path | None, Option(help="Use this tuning log, not the one in the cache.")]
Compiler = Annotated[str | None, Option(help="The C compiler to link with.")]
