"""Joins compiled kernels into one function, which calls them in turn with no Python between."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from loopwright import dtypes
from loopwright.codegen.llvm.interface import Entry
from loopwright.codegen.llvm.sequence import Callee, SequencePlan, Statement
from loopwright.driver.backends import backend_of
from loopwright.driver.kernels import Kernel, signature_of
from loopwright.ir.expr import index
from loopwright.ir.stmt import Buffer, Function
from loopwright.schedule import Lowered
from loopwright.target import Target

Array = NDArray[Any]


class SequenceCode(NamedTuple):
    """A sequence without its kernels, which differ between the variants of a target."""

    function: Function  # for its name and its parameters
    body: Sequence[Statement]
    constants: Mapping[Buffer, Array]
    updated: tuple[Buffer, ...]  # the outputs that are inputs too
    checks: tuple[str, ...]
    conditions: tuple[str, ...]
    allocated: tuple[tuple[int, str], ...]


def constant_buffer(array: Array) -> Buffer:
    return Buffer("constant", dtypes.parse(array.dtype), (index(array.size),))


def link_sequence(
    code: SequenceCode,
    callees: Sequence[tuple[Kernel, Sequence[Array]]],
    target: Target,
    symbol: str,
    clock: Array | None = None,
) -> Kernel:
    """Returns the kernel that runs `code`. Each callee comes with its packed weights."""
    weights = {id(x): x for _, own in callees for x in own}
    buffers = {key: constant_buffer(x) for key, x in weights.items()}
    function = replace(code.function, constants=(*code.constants, *buffers.values()))
    called = [Callee(x.entry.symbol, [buffers[id(y)] for y in own]) for x, own in callees]
    stamps = {} if clock is None else {f"{symbol}_clock": clock}
    plan = SequencePlan(code.body, called, next(iter(stamps), None))

    lowered = Lowered(function, (), code.checks, updated=code.updated)
    signature = signature_of(lowered, "cuda" if target.gpu else "cpu")
    signature = signature._replace(conditions=code.conditions, allocated=code.allocated)
    entry = Entry.of(function, signature, symbol)._replace(is_model=True)
    kernel = backend_of(target).emit(function, entry, target, plan)

    distinct = tuple({x.entry.symbol: x for x, _ in callees}.values())
    data = dict(zip(entry.constants, [*code.constants.values(), *weights.values()], strict=True))
    data |= {key: array for callee in distinct for key, array in callee.data.items()}
    externs = tuple(x for callee in distinct for x in callee.calls)
    return kernel._replace(data=data | stamps | kernel.data, calls=externs, callees=distinct)
