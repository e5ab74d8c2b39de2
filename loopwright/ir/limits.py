"""The limits on the size of a program. Each is far above real use."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from loopwright.errors import LoopwrightError
from loopwright.ir.expr import Expr
from loopwright.ir.visit import nodes

MAX_RANK = 32
MAX_ELEMENTS = 2**56  # so that a size in bytes, and any address, fits in 64 bits
MAX_NODES = 100_000  # distinct subexpressions of one stage, with those that are inlined into it
MAX_LOOP_DEPTH = 100
MAX_UNROLLED_STORES = 8192  # in one nest; LLVM takes seconds over that many
MAX_BUFFER_BYTES = 2**44  # of one temporary, so that the workspace's total size cannot overflow


def require_few_nodes(name: str, roots: Sequence[Expr]) -> None:
    """Raises if the expression of the stage `name` has over MAX_NODES distinct nodes."""
    if next(islice(nodes(*roots), MAX_NODES, None), None) is not None:
        raise LoopwrightError(
            f"the expression of {name} has over {MAX_NODES:,} distinct parts, which is the limit.\n"
            "  Write a long sum with te.sum, or make parts of it stages of their own."
        )
