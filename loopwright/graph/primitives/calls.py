"""Primitives that call what the graph cannot see into: a `te` kernel, or a Python function.

A call has a node for each result. Nodes with the same call and operands are computed together.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from loopwright import te
from loopwright.errors import LoopwrightError
from loopwright.graph.node import (
    Array,
    Kind,
    Primitive,
    Traced,
    Type,
    Value,
    as_value,
    bind,
    type_of,
    valid_dtype,
    valid_shape,
)
from loopwright.ir import Program
from loopwright.runtime import Module


@dataclass(frozen=True, eq=False, repr=False)
class HostCall:
    name: str
    function: Callable[..., Any]
    types: tuple[Type, ...]

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        given = self.function(*arrays)
        results = [np.asarray(x) for x in (given if isinstance(given, list | tuple) else [given])]
        if tuple(map(type_of, results)) != self.types:
            wanted, got = (", ".join(map(str, x)) for x in (self.types, map(type_of, results)))
            raise LoopwrightError(f"{self.name} must return {wanted}, and it returned {got}.")
        return results

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class KernelCall:
    inputs: tuple[te.Tensor, ...]
    outputs: tuple[te.Tensor, ...]

    @cached_property
    def program(self) -> Program:
        return Program([*self.inputs, *self.outputs])

    @cached_property
    def types(self) -> tuple[Type, ...]:
        return tuple(map(_type, self.outputs))

    @cached_property
    def _module(self) -> Module:
        from loopwright.autotune import compile  # only a call on known values needs a compiler

        return compile(self.program.args)

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        results = self._module(*arrays)
        return results if isinstance(results, tuple) else [results]

    def __repr__(self) -> str:
        return self.outputs[0].name


def _type(tensor: te.Tensor) -> Type:
    if not all(isinstance(extent, int) for extent in tensor.shape):
        raise LoopwrightError(
            f"{tensor.name} has the symbolic shape {tensor.shape}, and a node's is fixed.\n"
            "  Pass graph.kernel a function of tensors, which it calls with the operands' shapes."
        )
    return Type(valid_shape(tensor.shape), tensor.type.numpy)


def _call(name: str, kind: Kind) -> Primitive:
    return Primitive(
        name,
        kind,
        lambda *operands, call, result: call.types[result],
        lambda *arrays, call, result: call(*arrays)[result],
    )


KERNEL, HOST = _call("kernel", Kind.OPAQUE), _call("host", Kind.HOST)


def kernel(definition: Callable[..., Any] | Sequence[te.Tensor], *operands: Any) -> Any:
    """A `te` kernel as a node, or as a tuple of them if it has several outputs.

    `definition` is a function from tensors to the output or outputs, or else a list of tensors
    such as `lw.compile` takes. It is scheduled and tuned along with the graph's own kernels.
    """
    values = list(map(as_value, operands))
    if callable(definition) and not isinstance(definition, te.Tensor):
        given = [te.placeholder(x.shape, x.dtype, f"x{n}") for n, x in enumerate(values)]
        made = definition(*given)
        definition = [*given, *(made if isinstance(made, list | tuple) else [made])]
    program = Program(definition)  # type: ignore[arg-type]
    inputs = tuple(x for x in program.tensors if x not in program.outputs)
    if not program.outputs or len(program.tensors) < len(program.args):
        raise LoopwrightError("a kernel in a graph needs an output, and takes only tensors.")
    if list(map(_type, inputs)) != list(map(type_of, values)):
        wanted, got = (", ".join(map(str, x)) for x in (map(_type, inputs), map(type_of, values)))
        raise LoopwrightError(f"the kernel {program.outputs[0].name} takes {wanted}, got {got}.")
    return _one_or_all(results_of(KERNEL, KernelCall(inputs, program.outputs), values))


def host(
    function: Callable[..., Any], operands: Sequence[Any], types: Sequence[tuple[Any, object]]
) -> Any:
    """Calls a Python function on NumPy arrays each time the graph runs, between native segments.

    `types` has the (shape, dtype) of each result. The function must have no side effects.
    """
    valid = tuple(Type(valid_shape(shape), valid_dtype(dtype)) for shape, dtype in types)
    call = HostCall(getattr(function, "__name__", "a host function"), function, valid)
    return _one_or_all(results_of(HOST, call, list(map(as_value, operands))))


def results_of(
    primitive: Primitive, call: HostCall | KernelCall, operands: Sequence[Value]
) -> Sequence[Value]:
    if not any(isinstance(x, Traced) for x in operands):
        return call(*operands)  # type: ignore[arg-type]
    return [bind(primitive, *operands, call=call, result=n) for n in range(len(call.types))]


def _one_or_all(results: Sequence[Value]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
