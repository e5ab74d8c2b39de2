"""Options that several commands take."""

from typing import Annotated

from typer import Option

Exact = Annotated[
    bool,
    Option(help="--no-exact allows Winograd, with which a large pixel spoils its neighbours."),
]
