"""Tensor IR: what a program computes, with no word on the order. Scheduling never changes it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from loopwright import dtypes
from loopwright.dtypes import INDEX, DType
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Axis, Expr, Load, Reduce, Source, Var, as_int, index
from loopwright.ir.visit import loads, nodes, postorder


@dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """Defines one tensor, or several of one shape."""

    name: str

    def _layout(self) -> tuple[tuple[Expr, ...], tuple[DType, ...]]:
        """The extents of the outputs, and the type of each."""
        raise NotImplementedError

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        extents, types = self._layout()
        names = [self.name] if len(types) == 1 else [f"{self.name}.v{i}" for i in range(len(types))]
        return tuple(Tensor(names[i], dtype, extents, self, i) for i, dtype in enumerate(types))

    def output(self, position: int) -> Tensor:
        return self.outputs[position]

    @cached_property
    def input_tensors(self) -> tuple[Tensor, ...]:
        """The tensors that this operation reads, in order of first use."""
        sources = dict.fromkeys(load.source for load in loads(*self._values()))
        return tuple(source for source in sources if isinstance(source, Tensor))

    @cached_property
    def scalars(self) -> list[Var]:
        """The symbolic sizes and scalar arguments that this operation uses."""
        used = {var for expr in (*self._layout()[0], *self._values()) for var in expr.variables}
        return sorted((var for var in used if not isinstance(var, Axis)), key=lambda v: v.serial)

    def _values(self) -> tuple[Expr, ...]:
        return ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


@dataclass(frozen=True, eq=False, repr=False)
class Placeholder(Operation):
    """A tensor that each call passes in."""

    type: DType
    extents: tuple[Expr, ...]

    def _layout(self) -> tuple[tuple[Expr, ...], tuple[DType, ...]]:
        return self.extents, (self.type,)


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Operation):
    """A tensor that is known at build time. `array` is contiguous and read-only."""

    array: NDArray[Any]

    def _layout(self) -> tuple[tuple[Expr, ...], tuple[DType, ...]]:
        return tuple(map(index, self.array.shape)), (dtypes.parse(self.array.dtype),)


@dataclass(frozen=True, eq=False, repr=False)
class Compute(Operation):
    """Output n has the value `body[n]` at each point of `axis`.

    The body holds at most one reduction, which may have several results and may sit inside a
    larger expression, though not in a branch of a `Select`.
    """

    axis: tuple[Axis, ...]
    body: tuple[Expr, ...]

    def _layout(self) -> tuple[tuple[Expr, ...], tuple[DType, ...]]:
        return tuple(axis.extent for axis in self.axis), tuple(value.type for value in self.body)

    @cached_property
    def reduction(self) -> Reduce | None:
        return next((node for node in nodes(*self.body) if isinstance(node, Reduce)), None)

    @property
    def reduce_axis(self) -> tuple[Axis, ...]:
        return () if self.reduction is None else self.reduction.axes

    def _values(self) -> tuple[Expr, ...]:
        return self.body


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Tensor(Source):
    """An output of an operation. `A[i, j]`, `A[i][j]` and `A(i, j)` all read an element."""

    op: Operation
    value_index: int

    hint_as_operand = " Read an element of it, as in A[i, j]."
    __iter__ = None  # or Python would iterate by indexing, which never ends

    @property
    def shape(self) -> tuple[int | Expr, ...]:
        return tuple(n if (size := as_int(n)) is None else size for n in self.extents)

    @property
    def dtype(self) -> str:
        return self.type.name

    @property
    def ndim(self) -> int:
        return len(self.extents)

    def __call__(self, *indices: object) -> Expr:
        if len(indices) != self.ndim:
            raise LoopwrightError(f"{self!r} takes {self.ndim} indices, got {len(indices)}.")
        what = f"an index of {self.name}"
        return Load(self, tuple(arith.to_index(i, what) for i in indices))

    def __getitem__(self, indices: object) -> Any:
        return _Slice(self, ())[indices]

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={self.shape}, dtype={self.dtype!r})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class _Slice:
    """A tensor with its first indices given, on the way to an element."""

    tensor: Tensor
    indices: tuple[object, ...]

    __iter__ = None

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

    def __repr__(self) -> str:
        return f"{self.tensor.name}[{', '.join(map(str, self.indices))}]"


def spatial_axis(name: str, extent: Expr) -> Axis:
    return Axis(INDEX, name, ZERO, extent, False)


def operations(outputs: Iterable[Operation]) -> Sequence[Operation]:
    """Every operation that `outputs` need, producers first."""
    return list(postorder(outputs, lambda op: (tensor.op for tensor in op.input_tensors)))
