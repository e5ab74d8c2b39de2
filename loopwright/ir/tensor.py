"""Tensor IR: the operations that define a program's tensors, without saying in what order.

Scheduling never changes these objects.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from loopwright import dtypes
from loopwright.dtypes import INDEX, DType
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.broadcasting import broadcast, same
from loopwright.ir.dag import postorder
from loopwright.ir.expr import (
    ZERO,
    Axis,
    Expr,
    Load,
    Op,
    Operand,
    Reduce,
    Source,
    Var,
    as_int,
    index,
)
from loopwright.ir.functions import FUNCTIONS
from loopwright.ir.limits import MAX_ELEMENTS
from loopwright.ir.printer import Printer
from loopwright.ir.stmt import CFunction, Invoke, OnBuffers
from loopwright.ir.visit import loads, nodes, redirect, rewrite_loads, substitute

_Layout = tuple[DType, tuple[Expr, ...]]


@dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """The definition of one tensor, or of several that are computed together."""

    name: str
    tag: str = field(default="", kw_only=True)  # the compiler ignores `tag` and `attrs`
    attrs: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    replaces: Operation | None = field(default=None, kw_only=True)  # the original, after a rewrite

    if TYPE_CHECKING:  # so that `C.op.axis` passes, though only an operation with loops has it

        @property
        def axis(self) -> tuple[Axis, ...]: ...
        @property
        def reduce_axis(self) -> tuple[Axis, ...]: ...

    def _layouts(self) -> Sequence[_Layout]:
        """Returns the type and the extents of each output."""
        raise NotImplementedError

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        """The tensors that it defines."""
        layouts = self._layouts()
        return tuple(
            Tensor(self.name if len(layouts) == 1 else f"{self.name}.v{n}", *layout, self, n)
            for n, layout in enumerate(layouts)
        )

    @property
    def num_outputs(self) -> int:
        """The number of tensors that it defines."""
        return len(self.outputs)

    def output(self, position: int) -> Tensor:
        """Returns `outputs[position]`."""
        if not 0 <= position < len(self.outputs):
            raise LoopwrightError(
                f"{self.name} has {len(self.outputs)} outputs, not {position + 1}."
            )
        return self.outputs[position]

    @cached_property
    def input_tensors(self) -> tuple[Tensor, ...]:
        """The tensors that this operation reads, in order of first use."""
        sources = dict.fromkeys(load.source for load in loads(*self.expressions))
        return tuple(source for source in sources if isinstance(source, Tensor))

    @cached_property
    def scalars(self) -> list[Var]:
        """The symbolic sizes and scalar arguments that this operation uses."""
        extents = (extent for tensor in self.outputs for extent in tensor.extents)
        loops = (axis.extent for axis in getattr(self, "axis", ()))
        used = {var for expr in (*extents, *loops, *self.expressions) for var in expr.variables}
        return sorted((var for var in used if not isinstance(var, Axis)), key=lambda v: v.serial)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


@dataclass(frozen=True, eq=False, repr=False)
class Placeholder(Operation):
    """A tensor that each call passes in."""

    type: DType
    extents: tuple[Expr, ...]

    def _layouts(self) -> Sequence[_Layout]:
        return [(self.type, self.extents)]


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Operation):
    """A tensor that is known at build time. `array` is read-only."""

    array: NDArray[Any]

    def _layouts(self) -> Sequence[_Layout]:
        return [(dtypes.parse(self.array.dtype), tuple(map(index, self.array.shape)))]


@dataclass(frozen=True, eq=False, repr=False)
class Extern(Operation):
    """The operation of `te.extern`: a C function writes it, from whole `inputs` and `arguments`."""

    type: DType
    extents: tuple[Expr, ...]
    function: str
    library: str  # or "", if the function is loaded already
    inputs: tuple[Tensor, ...]
    arguments: tuple[Expr, ...]  # scalars that read nothing

    def _layouts(self) -> Sequence[_Layout]:
        return [(self.type, self.extents)]

    @cached_property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(self.inputs))

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.arguments

    @cached_property
    def call(self) -> Invoke:
        """The statement that computes it."""
        tiles = (*self.outputs, *self.inputs)
        firsts = (Load(x, (ZERO,) * x.ndim) for x in tiles)
        routine = OnBuffers(CFunction(self.function, self.library), tiles)
        return Invoke(routine, (*firsts, *self.arguments))

    def reading(self, sources: Mapping[Source, Any]) -> Self:
        """Returns a copy of the operation that reads `sources[x]` wherever this one reads x."""
        return replace(self, inputs=tuple(sources.get(x, x) for x in self.inputs))


@dataclass(frozen=True, eq=False, repr=False)
class Loops(Operation):
    """An operation that evaluates `body` at each point of `axis`, and so can be scheduled."""

    axis: tuple[Axis, ...]
    body: tuple[Expr, ...]

    @cached_property
    def reduction(self) -> Reduce | None:
        return reduction_in(self.body)

    @property
    def reduce_axis(self) -> tuple[Axis, ...]:
        return () if self.reduction is None else self.reduction.axes

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.body

    def mapped(self, rewrite: Callable[[Expr], Expr]) -> Self:
        """Returns a copy of the operation, with `rewrite` applied to each of its expressions."""
        return replace(self, body=tuple(map(rewrite, self.body)))

    def reading(self, sources: Mapping[Source, Source]) -> Self:
        """Returns a copy of the operation that reads `sources[x]` wherever this one reads x."""
        return self.mapped(lambda value: rewrite_loads(value, redirect(sources)))


@dataclass(frozen=True, eq=False, repr=False)
class Compute(Loops):
    """The operation of `te.compute`: output n has the value `body[n]` at each point of `axis`.

    The body holds at most one reduction, which may have several results and may sit inside a
    larger expression. It is evaluated at every point, even if it sits in a branch of a `Select`.
    """

    def _layouts(self) -> Sequence[_Layout]:
        return [(value.type, tuple(axis.extent for axis in self.axis)) for value in self.body]

    def at(self, indices: Sequence[Expr], output: int = 0) -> Expr:
        """Returns the expression for one element of an output."""
        return substitute(self.body[output], dict(zip(self.axis, indices, strict=True)))


@dataclass(frozen=True, eq=False, repr=False)
class InPlace(Loops):
    """An operation that initializes each output from `starts`, and then updates it in its loops.

    The iterations of an axis that `reduces` must run in order.
    """

    starts: tuple[Compute, ...]

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*(start.body[0] for start in self.starts), *self.body)

    def mapped(self, rewrite: Callable[[Expr], Expr]) -> Self:
        starts = tuple(start.mapped(rewrite) for start in self.starts)
        return replace(super().mapped(rewrite), starts=starts)


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(InPlace):
    """The operation of `te.scatter`. At each point of `axis`, `body` gives (value, *indices).

    The element at those indices becomes `combined`, an expression in which `old` stands for the
    element and `new` for the value.
    """

    old: Var
    new: Var
    combined: Expr
    # Only a schedule adds guards. A point is skipped unless all hold, and they are tested in order.
    guards: tuple[Expr, ...] = field(default=(), kw_only=True)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*super().expressions, *self.guards)

    def mapped(self, rewrite: Callable[[Expr], Expr]) -> Self:
        return replace(super().mapped(rewrite), guards=tuple(map(rewrite, self.guards)))

    def _layouts(self) -> Sequence[_Layout]:
        return self.starts[0]._layouts()

    def combine(self, old: Expr, new: Expr) -> Expr:
        """Returns what an element that holds `old` becomes, given the update `new`."""
        return substitute(self.combined, {self.old: old, self.new: new})

    @cached_property
    def scalars(self) -> list[Var]:
        own = self.combined.variables - {self.old, self.new}
        return sorted(own.union(super().scalars), key=lambda var: var.serial)


@dataclass(frozen=True, eq=False, repr=False)
class Scan(InPlace):
    """A recurrence along dimension 0. `starts` give the first rows, and `updates` each later one.

    The updates read the rows before theirs through the placeholders in `states`.
    """

    states: tuple[Tensor, ...]
    updates: tuple[Tensor, ...]

    def _layouts(self) -> Sequence[_Layout]:
        return [(state.type, state.extents) for state in self.states]

    @property
    def scan_axis(self) -> Axis:
        return self.axis[0]

    @cached_property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return (*super().input_tensors, *self.updates)

    @cached_property
    def body_ops(self) -> Sequence[Operation]:
        """The scan body: the updates, and the operations between the states and them, in order."""
        inside = {tensor.op for tensor in (*self.states, *self.updates)}
        for op in (upstream := operations(update.op for update in self.updates)):
            if any(tensor.op in inside for tensor in op.input_tensors):
                inside.add(op)
        return [op for op in upstream if op in inside and not isinstance(op, Placeholder)]


class _Extent(int):
    """A constant extent. It is an int that also has `.value`, as TVM's constants do."""

    @property
    def value(self) -> int:
        return int(self)


def _operator(op: Op, is_reflected: bool = False) -> Callable[[Tensor, Tensor | Operand], Any]:
    """Returns the method that applies `op` to each element of a tensor and another operand."""
    function = arith.power if op is Op.POWER else partial(arith.binary, op)

    def method(self: Tensor, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            raise LoopwrightError(f"an array cannot meet {self.name}. Wrap it in te.constant.")
        if not (isinstance(other, Tensor) or arith.is_operand(other)):
            return NotImplemented
        operands = (other, self) if is_reflected else (self, other)
        if isinstance(other, Expr) and (not self.ndim or _is_of_a_stage(other)):
            return function(*operands)  # which reads a lone element, and refuses any other tensor
        return _elementwise(FUNCTIONS[op].name, function, *operands)

    return method


def _operators(op: Op) -> tuple[Callable[[Tensor, Tensor | Operand], Any], ...]:
    return _operator(op), _operator(op, is_reflected=True)


def _comparison(function: Callable[[Expr, Any], Expr]) -> Callable[[Tensor, Any], Expr]:
    """Returns the method that compares a lone element. An `if` would take any tensor as true."""
    return lambda self, other: function(arith.convert(self), arith.as_scalar(other))


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Tensor(Source):
    """An output of an operation. `A[i, j]`, `A[i][j]` and `A(i, j)` all read an element.

    Arithmetic on whole tensors, such as `A + B` or `2 * A`, broadcasts and gives a new stage. In an
    expression, a tensor with no dimensions stands for its element.
    """

    op: Operation
    """The operation that defines it."""
    value_index: int
    """Its position among that operation's outputs."""

    hint_as_operand = " Read an element of it, as in A[i, j]."

    @property
    def shape(self) -> tuple[int | Expr, ...]:
        """The extents: an int for each constant one, and an expression for each symbolic one."""
        return tuple(n if (size := as_int(n)) is None else _Extent(size) for n in self.extents)

    @property
    def dtype(self) -> str:
        """The name of the elements' type, such as "float32"."""
        return self.type.name

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.extents)

    def __call__(self, *indices: object) -> Expr:
        if len(indices) != self.ndim:
            raise LoopwrightError(f"{self!r} takes {self.ndim} indices, got {len(indices)}.")
        what = f"an index of {self.name}"
        return Load(self, tuple(arith.to_index(i, what) for i in indices))

    def __getitem__(self, indices: object) -> Any:
        return _Slice(self, ())[indices]

    __iter__ = None  # or Python would iterate by indexing, which never ends
    __array_ufunc__ = None  # so that `np.float32(2) * A` comes here, and makes no object array

    def astype(self, dtype: object) -> Tensor:
        """Returns a new stage that converts each element, as NumPy's `astype` does."""
        return _elementwise("cast", lambda x: x.astype(dtype), self)

    __add__, __radd__ = _operators(Op.ADD)
    __sub__, __rsub__ = _operators(Op.SUB)
    __mul__, __rmul__ = _operators(Op.MUL)
    __truediv__, __rtruediv__ = _operators(Op.DIV)
    __floordiv__, __rfloordiv__ = _operators(Op.FLOORDIV)
    __mod__, __rmod__ = _operators(Op.MOD)
    __pow__, __rpow__ = _operators(Op.POWER)
    __lshift__, __rlshift__ = _operators(Op.SHL)
    __rshift__, __rrshift__ = _operators(Op.SHR)
    __and__, __rand__ = _operators(Op.AND)
    __or__, __ror__ = _operators(Op.OR)
    __xor__, __rxor__ = _operators(Op.XOR)
    __lt__, __le__, __gt__, __ge__ = map(
        _comparison, (operator.lt, operator.le, operator.gt, operator.ge)
    )

    def __neg__(self) -> Tensor:
        return _elementwise("negative", operator.neg, self)

    def __abs__(self) -> Tensor:
        return _elementwise("abs", abs, self)

    def __invert__(self) -> Tensor:
        return _elementwise("invert", operator.invert, self)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={self.shape}, dtype={self.dtype!r})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class _Slice:
    """A tensor with only its first indices given, such as the `A[i]` of `A[i][j]`."""

    tensor: Tensor
    indices: tuple[object, ...]

    @property
    def hint_as_operand(self) -> str:
        return f" {self.tensor.name} takes {self.tensor.ndim} indices."

    def __getitem__(self, more: object) -> Expr | _Slice:
        indices = (*self.indices, *(more if isinstance(more, tuple) else (more,)))
        if len(indices) < self.tensor.ndim:
            return _Slice(self.tensor, indices)
        return self.tensor(*indices)

    def _refuse(self, *_: object) -> Expr:
        return arith.convert(self)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __iter__ = None

    def __repr__(self) -> str:
        return f"{self.tensor.name}[{', '.join(map(str, self.indices))}]"


def _is_of_a_stage(value: Expr) -> bool:
    """Whether `value` uses an axis or reduces, and so belongs in the body of a `te.compute`."""
    return any(isinstance(node, Axis | Reduce) for node in nodes(value))


def _elementwise(name: str, function: Callable[..., Expr], *operands: Tensor | Operand) -> Tensor:
    """Returns a new stage that applies `function` to the operands, broadcast together."""
    shape = broadcast(*(x.shape for x in operands if isinstance(x, Tensor)))
    if math.prod(n or 1 for n in shape if isinstance(n, int)) > MAX_ELEMENTS:
        raise LoopwrightError(f"the shape of {name}, {shape}, has more than 2**56 elements.")
    axes = tuple(spatial_axis(f"i{d}", arith.convert(n)) for d, n in enumerate(shape))

    def element(x: Tensor) -> Expr:
        own = zip(x.shape, axes[len(axes) - x.ndim :], strict=True)
        return x(*(0 if same(n, 1) else i for n, i in own))

    value = function(*(element(x) if isinstance(x, Tensor) else x for x in operands))
    return Compute(name, axes, (arith.cast(value, value.type.stored),)).output(0)


def spatial_axis(name: str, extent: Expr) -> Axis:
    """Returns a new axis over [0, extent) whose iterations are independent."""
    return Axis(INDEX, name, ZERO, extent, False)


def reducing_axis(name: str, extent: Expr, begin: Expr = ZERO) -> Axis:
    """Returns a new axis over [begin, begin + extent) whose iterations may update one element."""
    return Axis(INDEX, name, begin, extent, True)


def axes_over(extents: Iterable[Expr]) -> tuple[Axis, ...]:
    """Returns a new spatial axis for each extent, named ax0, ax1 and so on."""
    return tuple(spatial_axis(f"ax{n}", extent) for n, extent in enumerate(extents))


def reduction_in(body: Sequence[Expr]) -> Reduce | None:
    """Returns the reduction in the body of a stage, if it has one."""
    return next((node for node in nodes(*body) if isinstance(node, Reduce)), None)


def all_inputs(op: Operation) -> list[Tensor]:
    """Returns the tensors that `op` reads. For a scan, that includes what its body reads."""
    parts = (op, *op.body_ops) if isinstance(op, Scan) else (op,)
    return [tensor for part in parts for tensor in part.input_tensors]


def operations(outputs: Iterable[Operation]) -> Sequence[Operation]:
    """Returns every operation that `outputs` need, producers first."""
    return list(postorder(outputs, lambda op: (tensor.op for tensor in op.input_tensors)))


def show_definition(op: Operation) -> str:
    """Returns the definition of an operation as text, with a line for each output."""
    printer, lines = Printer(), list[str]()
    for n, tensor in enumerate(op.outputs):
        if isinstance(op, Compute):
            lines += printer.line("{} = {}", Load(tensor, op.axis), op.body[n])
        elif isinstance(op, Scatter):
            element = Load(tensor, op.body[1:])
            lines += printer.line("{} = {}", element, op.combine(element, op.body[0]))
        elif isinstance(op, Scan):
            lines += [f"{printer.name(tensor)}[t] = {printer.name(op.updates[n])}[t]"]
        elif isinstance(op, Extern):
            given = printer.listed([*map(printer.name, op.inputs), *op.arguments])
            lines += [f"{printer.name(tensor)} = {op.function}({given})"]
        else:
            lines += [f"{printer.name(tensor)}: {printer.shape(tensor.type, tensor.extents)}"]
    return "\n".join(lines)


def copy_of(tensor: Tensor, name: str) -> Compute:
    """Returns an operation that copies `tensor`."""
    axes = axes_over(tensor.extents)
    return Compute(name, axes, (Load(tensor, axes),))


def top_level_ops(ops: Sequence[Operation]) -> list[Operation]:
    """Returns the operations in `ops` that are neither a state nor in the body of a scan."""
    scans = [op for op in ops if isinstance(op, Scan)]
    inside = {op for scan in scans for op in (*scan.body_ops, *(state.op for state in scan.states))}
    return [op for op in ops if op not in inside]
