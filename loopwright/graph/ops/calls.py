"""Primitives that call what the graph cannot see into: a `te` kernel, or a Python function.

A call has a node for each result. Nodes with the same call and operands are computed together.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from loopwright import te
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import (
    HOST,
    KERNEL,
    Array,
    Operand,
    Type,
    Value,
    as_list,
    as_value,
    bind_call,
    type_of,
    valid_dtype,
    valid_shape,
)
from loopwright.ir import Expr, Program
from loopwright.ir.arith import const
from loopwright.ir.expr import Var, as_int, size_variable
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.visit import substitute
from loopwright.runtime import Module


@dataclass(frozen=True, eq=False, repr=False)
class HostCall:
    """A Python function with results of known types. It has no derivative."""

    name: str
    function: Callable[..., Any]
    types: tuple[Type, ...]
    has_effects = False

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        given = self.function(*arrays)
        results = [np.asarray(x) for x in as_list(given)]
        if tuple(map(type_of, results)) != self.types:
            wanted, got = (", ".join(map(str, x)) for x in (self.types, map(type_of, results)))
            raise LoopwrightError(f"{self.name} must return {wanted}, and it returned {got}.")
        return results

    def jvp(self, *_: object) -> Any:
        raise LoopwrightError(f"{self.name} runs in Python, and has no derivative.")

    vjp = jvp

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class KernelCall:
    """A `te` program. Its derivatives are kernels too, from `te.jvp` and `te.gradient`."""

    inputs: tuple[te.Tensor, ...]
    outputs: tuple[te.Tensor, ...]
    module: Module | None = None  # what runs on known values, if it has been built already
    has_effects = False
    _derived: dict[Hashable, KernelCall] = field(default_factory=dict)

    @staticmethod
    def of(args: Sequence[te.Tensor], module: Module | None = None) -> KernelCall:
        program = Program(args)
        if not program.outputs or len(program.tensors) < len(program.args):
            raise LoopwrightError("a kernel in a graph needs an output, and takes only tensors.")
        inputs = tuple(x for x in program.tensors if x not in program.outputs)
        return KernelCall(inputs, program.outputs, module)

    @staticmethod
    def of_function(definition: Callable[..., Any], types: Sequence[Type]) -> KernelCall:
        given = [te.placeholder(x.shape, x.dtype, f"x{n}") for n, x in enumerate(types)]
        return KernelCall.of([*given, *as_list(definition(*given))])

    @property
    def names(self) -> list[str]:
        return [x.name for x in self.inputs]

    @cached_property
    def program(self) -> Program:
        return Program([*self.inputs, *self.outputs])

    @cached_property
    def types(self) -> tuple[Type, ...]:
        return tuple(map(_type, self.outputs))

    @cached_property
    def _module(self) -> Module:
        from loopwright.autotune import compile  # only a call on known values needs a compiler

        return self.module or compile(self.program.args)

    def apply(self, operands: Sequence[Value]) -> Sequence[Value]:
        """Applies the kernel. One with symbolic sizes runs as a host step, outside any segment."""
        pairs = list(zip(self.inputs, operands, strict=False))
        extents = (pair for x, y in pairs for pair in zip(x.extents, y.shape, strict=False))
        sizes = {v: const(n, v.type) for x, n in extents if (v := size_variable(x)) is not None}
        wanted, got = [_type(x, sizes) for x in self.inputs], list(map(type_of, operands))
        if wanted != got:
            listed = (", ".join(map(str, x)) for x in (wanted, got))
            raise LoopwrightError("the kernel {} takes {}, got {}.".format(self, *listed))
        if not sizes:
            return bind_call(KERNEL, self, operands)
        types = tuple(_type(x, sizes) for x in self.outputs)
        return bind_call(HOST, _SizedCall(self, types), operands)

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return as_list(self._module(*arrays))

    def jvp(self, tangents: Sequence[Any], operands: Sequence[Value], results: Any) -> list[Any]:
        given, wanted = [t is not None for t in tangents], [x.type.is_float for x in self.outputs]
        return self._derivative(te.jvp, given, wanted, operands, tangents)

    def vjp(
        self,
        cotangents: Sequence[Any],
        operands: Sequence[Value],
        results: Any,
        wanted: Sequence[bool],
    ) -> list[Any]:
        given = [g is not None for g in cotangents]
        return self._derivative(te.gradient, wanted, given, operands, cotangents)

    def _derivative(
        self,
        derive: Callable[..., Sequence[te.Tensor]],
        inputs: Sequence[bool],
        outputs: Sequence[bool],
        operands: Sequence[Value],
        seeds: Sequence[Any],
    ) -> list[Any]:
        """Applies the derivative kernel, which takes the operands and then the given seeds."""
        given = [x for x in seeds if x is not None]
        if (key := (derive, *inputs, *outputs)) not in self._derived:
            seeded = zip(self.inputs if derive is te.jvp else self.outputs, seeds, strict=True)
            heads = [te.placeholder(x.shape, x.dtype, "head") for x, y in seeded if y is not None]
            chosen = (list(compress(*x)) for x in ((self.outputs, outputs), (self.inputs, inputs)))
            self._derived[key] = KernelCall((*self.inputs, *heads), tuple(derive(*chosen, heads)))
        found = iter(self._derived[key].apply([*operands, *given]))
        return [next(found) if x else None for x in (outputs if derive is te.jvp else inputs)]

    def __repr__(self) -> str:
        return self.outputs[0].name


class _SizedCall:
    """A call of a kernel with symbolic sizes, with the result types of this one call."""

    has_effects = False

    def __init__(self, kernel: KernelCall, types: tuple[Type, ...]) -> None:
        self._kernel, self.types, self.jvp, self.vjp = kernel, types, kernel.jvp, kernel.vjp

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return self._kernel(*arrays)

    def __repr__(self) -> str:
        return repr(self._kernel)


def _type(tensor: te.Tensor, sizes: Mapping[Var, Expr] | None = None) -> Type:
    extents = (simplify(substitute(x, sizes), Scope()) if sizes else x for x in tensor.extents)
    if None in (shape := tuple(map(as_int, extents))):
        raise LoopwrightError(
            f"{tensor.name} has the symbolic shape {tensor.shape}, which the operands do not fix.\n"
            "  Pass a function of tensors, which is called with the operands' shapes."
        )
    return Type(valid_shape(shape), tensor.type.numpy)


def kernel(definition: Callable[..., Any] | Sequence[te.Tensor], *operands: Operand) -> Any:
    """Applies a `te` kernel to values. Returns its result, or a tuple if it has several.

    `definition` is a function from tensors to the output or outputs, or else a list of tensors such
    as `lw.compile` takes. It is scheduled and tuned along with the graph's own kernels.
    """
    values = list(map(as_value, operands))
    if callable(definition) and not isinstance(definition, te.Tensor):
        call = KernelCall.of_function(definition, list(map(type_of, values)))
    else:
        call = KernelCall.of(definition)  # type: ignore[arg-type]
    return _one_or_all(call.apply(values))


def host(
    function: Callable[..., Any],
    operands: Sequence[Operand],
    types: Sequence[tuple[Sequence[int], object]],
) -> Any:
    """Calls a Python function on NumPy arrays each time the graph runs, between native segments.

    `types` has the (shape, dtype) of each result. The function must have no side effects.
    """
    valid = tuple(Type(valid_shape(shape), valid_dtype(dtype)) for shape, dtype in types)
    call = HostCall(getattr(function, "__name__", "a host function"), function, valid)
    return _one_or_all(bind_call(HOST, call, list(map(as_value, operands))))


def _one_or_all(results: Sequence[Value]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
