"""Joins compiled kernels into one function, which calls them in turn with no Python between."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from loopwright import dtypes
from loopwright.codegen.llvm.sequence import KernelCall, SequencePlan
from loopwright.driver.backends import emit
from loopwright.driver.kernels import Kernel
from loopwright.ir.expr import index
from loopwright.ir.stmt import NOTHING, Buffer, Function
from loopwright.schedule import Lowered
from loopwright.target import Target


class ArgumentAddress(NamedTuple):
    """Where an argument of a call is: in a parameter, in a constant, or else in the arena."""

    base: Buffer | NDArray[Any] | None
    offset: int = 0  # in bytes


class SequenceStep(NamedTuple):
    """One call of a sequence."""

    kernel: Kernel
    arguments: Sequence[ArgumentAddress]  # for its parameters, and then for its constants


def link_sequence(
    name: str,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    steps: Sequence[SequenceStep],
    arena_bytes: int,
    target: Target,
    symbol: str,
    clock: NDArray[Any] | None = None,
) -> Kernel:
    """Returns a kernel that runs `steps` in order. A `clock` gets timestamps around each step."""
    bases = [x.base for step in steps for x in step.arguments]
    arrays = list({id(x): x for x in bases if not isinstance(x, Buffer | None)}.values())
    constants = tuple(Buffer("constant", dtypes.parse(x.dtype), (index(x.size),)) for x in arrays)
    function = Function(name, (*inputs, *outputs), tuple(outputs), NOTHING, constants)
    positions = {id(x): n for n, x in enumerate([*function.params, *arrays])}
    calls = [
        KernelCall(kernel.entry.symbol, [(positions.get(id(base)), offset) for base, offset in own])
        for kernel, own in steps
    ]
    callees = tuple({step.kernel.entry.symbol: step.kernel for step in steps}.values())
    checks = tuple(dict.fromkeys(x for callee in callees for x in callee.entry.signature.checks))
    stamps = {} if clock is None else {f"{symbol}_clock": clock}
    plan = SequencePlan(len(positions), calls, arena_bytes, next(iter(stamps), None))
    kernel = emit(Lowered(function, (), checks), function, target, symbol, plan)

    data = dict(zip(kernel.entry.constants, arrays, strict=True))
    data |= {key: array for callee in callees for key, array in callee.data.items()}
    externs = tuple(x for callee in callees for x in callee.calls)
    return kernel._replace(data=data | stamps | kernel.data, calls=externs, callees=callees)
