"""`np.wrap`, which turns compiled kernels and graphs into differentiable functions of arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Value
from loopwright.graph.wrapping import Wrapped
from loopwright.numpy._core.arrays import as_result
from loopwright.numpy._core.operands import UnsupportedError, operand
from loopwright.numpy._core.pytrees import Function

if TYPE_CHECKING:
    from loopwright.graph import Executable, Graph
    from loopwright.runtime import Module
    from loopwright.te import Tensor


def wrap(source: Graph | Executable | Module | Sequence[Tensor] | Function) -> Function:
    """Returns a function from the inputs of `source` to its output, or to a tuple of its outputs.

    `source` is a `Graph`, an `Executable`, a compiled module, a list of tensors such as
    `lw.compile` takes, or a function from tensors to tensors. The function and its derivatives run
    as native code. Under `lw.jit`, they are compiled along with the rest.
    """
    inner = Wrapped(source)

    def function(*args: Any, **named: Any) -> Any:
        operands = [_operand(x, inner.name) for x in inner.arranged(args, named)]
        results = tuple(as_result(_own(x, operands)) for x in inner(operands))
        return results[0] if len(results) == 1 else results

    function.__name__ = function.__qualname__ = inner.name
    function.has_effects = inner.has_effects  # type: ignore[attr-defined]
    return function


def _operand(x: Any, name: str) -> Value:
    try:
        return operand(x)
    except (UnsupportedError, ValueError):
        raise LoopwrightError(f"{name} takes arrays of real numbers or bools, got {x!r}.") from None


def _own(result: Value, operands: list[Value]) -> Value:
    """Copies a result that is a constant of the graph, or that shares memory with an input."""
    if not isinstance(result, np.ndarray):
        return result
    arrays = (x for x in operands if isinstance(x, np.ndarray))
    is_shared = not result.flags.writeable or any(np.may_share_memory(result, x) for x in arrays)
    return result.copy() if is_shared else result
