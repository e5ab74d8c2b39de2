"""Primitives that call what the graph cannot see into: a `te` kernel, or a Python function.

A call has a node for each result. Nodes with the same call and operands are computed together.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, count
from typing import Any, ClassVar

import numpy as np

from loopwright import te
from loopwright.errors import LoopwrightError, SizeError
from loopwright.graph.ir.calls import SizedCall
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
from loopwright.ir import Program
from loopwright.ir.expr import Var, size_variable
from loopwright.ir.size_expressions import from_expr
from loopwright.ir.sizes import Dim, Size, Symbol, mismatch_error, size_of, substitute
from loopwright.runtime import Module


@dataclass(frozen=True, eq=False, repr=False)
class HostCall(SizedCall):
    """A Python function with results of known types. It has no derivative."""

    name: str
    function: Callable[..., Any]
    types: tuple[Type, ...]
    defines: tuple[Symbol, ...] = field(default=(), kw_only=True)

    takes_stacks: ClassVar[bool] = False  # whether it maps itself over more leading axes

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        results = [np.asarray(x) for x in as_list(self.function(*arrays))]
        got = tuple(map(type_of, results))
        are_alike = [(len(x.shape), x.dtype) for x in self.types] == [
            (x.ndim, x.dtype) for x in results
        ]
        if not are_alike or got != substitute(self.types, self.found(results)):
            wanted, given = (", ".join(map(str, x)) for x in (self.types, got))
            raise SizeError(f"{self.name} must return {wanted}, and it returned {given}.")
        return results

    def jvp(self, *_: object) -> Any:
        raise LoopwrightError(f"{self.name} runs in Python, and has no derivative.")

    vjp = jvp

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Draw(SizedCall):
    """Float64 random numbers from NumPy, new in each run. A `seed` fixes their sequence."""

    types: tuple[Type, ...]
    distribution: str  # the name of a method of a generator that takes just a shape
    seed: int | None = None
    generator: np.random.Generator = field(default_factory=np.random.default_rng)
    is_random = True

    def restarted(self) -> Draw:
        return replace(self, generator=np.random.default_rng(self.seed))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy from a pickle or from the cache must not repeat the numbers of another."""
        vars(self).update(state, generator=np.random.default_rng(state["seed"]))

    def __call__(self) -> Sequence[Array]:
        return [np.asarray(getattr(self.generator, self.distribution)(self.types[0].shape))]

    def __repr__(self) -> str:
        return self.distribution


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AtSizes(SizedCall):
    """A call of a kernel or a graph that takes any sizes, with the types of this one call."""

    inner: Any
    types: tuple[Type, ...]

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return self.inner(*arrays)  # type: ignore[no-any-return]

    def jvp(self, *given: Any) -> Any:
        return self.inner.jvp(*given)

    def vjp(self, *given: Any) -> Any:
        return self.inner.vjp(*given)

    @property
    def program(self) -> Program:
        return self.inner.program  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return repr(self.inner)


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
        sizes = {n: te.var(str(n)) for x in types for n in x.shape if type(n) is Size}
        shapes: Any = ([sizes.get(n, n) for n in x.shape] for x in types)
        given = list(
            map(te.placeholder, shapes, (x.dtype for x in types), map("x{}".format, count()))
        )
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
        given = zip(self.inputs, operands, strict=False)
        extents = (pair for x, y in given for pair in zip(x.extents, y.shape, strict=False))
        sizes = {v: n for x, n in extents if (v := size_variable(x)) is not None}
        wanted, got = [_type(x, sizes) for x in self.inputs], list(map(type_of, operands))
        if wanted != got:
            listed = (", ".join(map(str, x)) for x in (wanted, got))
            shapes = zip(wanted, got, strict=False)
            pairs = (pair for x, y in shapes for pair in zip(x.shape, y.shape, strict=False))
            raise mismatch_error("the kernel {} takes {}, got {}.".format(self, *listed), pairs)
        if not sizes:
            return bind_call(KERNEL, self, operands)
        types = tuple(_type(x, sizes) for x in self.outputs)
        return AtSizes(types=types, inner=self).bound(KERNEL, operands)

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


def _type(tensor: te.Tensor, sizes: Mapping[Var, Dim] | None = None) -> Type:
    shape = tuple(from_expr(x, (sizes or {}).get) for x in tensor.extents)
    if None in shape:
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
    types: Sequence[tuple[Sequence[Dim | str], object]],
) -> Any:
    """Calls a Python function on NumPy arrays each time the graph runs, between native segments.

    `types` has the (shape, dtype) of each result. A string in a shape names a size that only the
    results tell. The function must have no side effects.
    """
    found = {n: Symbol.fresh(n) for shape, _ in types for n in as_list(shape) if isinstance(n, str)}
    shapes = ([size_of(found[n]) if n in found else n for n in as_list(x)] for x, _ in types)
    valid = tuple(map(Type, map(valid_shape, shapes), (valid_dtype(x) for _, x in types)))
    name = getattr(getattr(function, "func", function), "__name__", "a host function").lstrip("_")
    call = HostCall(types=valid, defines=tuple(found.values()), name=name, function=function)
    return _one_or_all(call.bound(HOST, list(map(as_value, operands))))


def _one_or_all(results: Sequence[Value]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
