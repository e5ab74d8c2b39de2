"""Differentiates a scan through its step function.

Once the scan has run, its rows are known, so all its steps can be written as ordinary stages that
map each row to the next. The derivative of those stages is then made into a scan again, which runs
forwards for tangents and backwards for adjoints.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from loopwright.errors import LoopwrightError
from loopwright.ir.expr import Axis, Expr, Load, Source, as_int
from loopwright.ir.linear import Linear
from loopwright.ir.tensor import Compute, Scan, Tensor, axes_over, copy_of, operations, spatial_axis
from loopwright.ir.visit import rewrite_loads, substitute
from loopwright.te.derivatives.stages import stage
from loopwright.te.scans import scan
from loopwright.te.tensors import placeholder

Reader = Callable[[Sequence[Expr]], Expr]


class StepFunction:
    """All the steps of a scan as ordinary stages: row u of `after` follows from row u of `before`.

    Those two lists have a tensor for each float state. `placeholders` stand for their derivatives.
    """

    def __init__(self, op: Scan) -> None:
        self.name, self.first, self.count = op.name, op.scan_axis.begin, op.scan_axis.extent
        if (as_int(self.first) or 0) < 1:
            raise LoopwrightError(
                f"the derivative of {op.name} needs a fixed number of first rows."
            )
        new: dict[Source, Tensor] = {}
        for state, result in zip(op.states, op.outputs, strict=True):
            u, *rest = axes = self.axes(state)
            new[state] = stage(axes, result(u + self.first - 1, *rest), f"{result.name}.before")
        for inner in op.body_ops:
            assert isinstance(inner, Compute)
            u, *rest = axes = (spatial_axis("u", self.count), *inner.axis[1:])
            readers = {x: self._reader(y, u, x in op.states) for x, y in new.items()}
            body = (substitute(x, {inner.axis[0]: u + self.first}) for x in inner.body)
            outputs = Compute(inner.name, axes, tuple(_reading(x, readers) for x in body)).outputs
            new.update(zip(inner.outputs, outputs, strict=True))
        self.floats = [n for n, x in enumerate(op.states) if x.type.is_float]
        self.before = [new[op.states[n]] for n in self.floats]
        self.after = [new[op.updates[n]] for n in self.floats]
        self.placeholders = [placeholder(x.shape, x.type, x.name) for x in self.before]
        self.stages = [x.op for n, x in enumerate(new.values()) if n >= len(op.states)]

    def axes(self, like: Tensor, count: Expr | None = None) -> tuple[Axis, ...]:
        time = spatial_axis("u", self.count if count is None else count)
        return (time, *axes_over(like.extents)[1:])

    def _reader(self, tensor: Tensor, u: Axis, is_state: bool) -> Reader:
        def read(indices: Sequence[Expr]) -> Expr:
            if as_int(Linear.of(indices[0] - u - self.first).expr()) != -is_state:
                raise LoopwrightError(
                    f"the derivative of {self.name} needs each step to read only the row just "
                    "before it.\n  Carry older rows along in states of their own."
                )
            return tensor(u, *indices[1:])

        return read

    def as_scan(
        self,
        inits: Sequence[Tensor],
        updates: Sequence[Tensor],
        extras: Sequence[Reader | None],
        is_reversed: bool,
    ) -> list[Tensor]:
        """Returns a scan of `updates`. A placeholder is its state's last row, plus any extra.

        Row 0 is the init. Row t is step t - 1 of the update or, if `is_reversed`, step count - t.
        """
        length = Linear.of(self.count + 1).expr()
        states = [placeholder((length, *x.shape[1:]), x.type, x.name) for x in self.placeholders]
        copies = [copy_of(x, f"{x.name}.next") for x in updates]
        new: dict[Source, Tensor] = dict(zip(self.placeholders, states, strict=True))
        more: dict[Source, Reader | None] = dict(zip(self.placeholders, extras, strict=True))
        for op in operations(copies):
            if op not in copies and not any(x in new for x in op.input_tensors):
                continue
            if not isinstance(op, Compute):
                raise LoopwrightError(f"the derivative of {self.name} would need a scatter in it.")
            t = spatial_axis("t", length)
            u = self.count - t if is_reversed else t - 1

            def read(x: Source, indices: Sequence[Expr], t: Axis = t) -> Expr:
                value = new[x](t - 1 if x in more else t, *indices[1:])
                return value + extra(indices) if (extra := more.get(x)) else value

            readers = {x: lambda indices, x=x: read(x, indices) for x in new}
            body = tuple(_reading(substitute(x, {op.axis[0]: u}), readers) for x in op.body)
            new.update(
                zip(op.outputs, Compute(op.name, (t, *op.axis[1:]), body).outputs, strict=True)
            )
        found = scan(inits, [new[x.output(0)] for x in copies], states, name=f"{self.name}.carried")
        return list(found) if isinstance(found, tuple) else [found]


def _reading(value: Expr, readers: Mapping[Source, Reader]) -> Expr:
    def read(load: Load) -> Expr:
        return readers[load.source](load.indices) if load.source in readers else load

    return rewrite_loads(value, read)
