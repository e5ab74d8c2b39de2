"""Differentiates a scan through its step function.

Once the scan has run, its rows are known, so all its steps can be written as ordinary stages that
map each row to the next. The derivative of those stages is then made into a scan again, which runs
forwards for tangents and backwards for adjoints.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import Axis, Expr, Load, Source, as_int
from loopwright.ir.linear import Linear
from loopwright.ir.tensor import (
    Compute,
    Scan,
    Tensor,
    axes_over,
    copy_of,
    operations,
    reducing_axis,
    spatial_axis,
)
from loopwright.ir.visit import loads, rewrite_loads, substitute
from loopwright.te.derivatives.stages import stage
from loopwright.te.scans import scan
from loopwright.te.tensors import placeholder

_Renaming = dict[Source, Tensor]
_MOST_ROWS = 16  # how far back a step may read, as each row becomes a state


def first_order(op: Scan) -> Scan:
    """Returns `op` or, if it reads older rows than the last, a scan that carries those as states.

    The outputs of `op` come first. `S[t - 2]` becomes `Older[t - 1]`, with `Older[t] = S[t - 1]`.
    """
    body = [x for x in op.body_ops if isinstance(x, Compute)]

    def lag(inner: Compute, load: Load) -> int:
        rows = load.source in op.states and as_int(
            Linear.of(inner.axis[0] - load.indices[0]).expr()
        )
        return rows if rows and rows <= _MOST_ROWS else 0

    reads = [(load.source, lag(x, load)) for x in body for load in loads(*x.body)]
    if all(rows < 2 for _, rows in reads):
        return op
    new: _Renaming = {x: placeholder(x.shape, x.type, x.name) for x in op.states}
    starts, states, copies = list(op.starts), list(new.values()), []
    delayed: dict[tuple[Source, int], Tensor] = {(x, 1): new[x] for x in op.states}
    for state, start in zip(op.states, op.starts, strict=True):
        for rows in range(1, max((n for x, n in reads if x is state), default=0)):
            name = f"{state.name}.older"
            states.append(placeholder(state.shape, state.type, name))
            delayed[state, rows + 1] = states[-1]
            t, *rest = axes = axes_over(start.output(0).extents)
            starts.append(
                Compute(name, axes, (arith.guarded([t >= rows], start.at([t - rows, *rest])),))
            )
            t, *rest = axes = axes_over(state.extents)
            copies.append(stage(axes, delayed[state, rows](t - 1, *rest), name))

    def read(inner: Compute, load: Load) -> Expr:
        if (rows := lag(inner, load)) > 1:
            return delayed[load.source, rows](inner.axis[0] - 1, *load.indices[1:])
        return Load(new.get(load.source, load.source), load.indices)

    for inner in body:
        values = tuple(rewrite_loads(x, partial(read, inner)) for x in inner.body)
        new.update(zip(inner.outputs, Compute(inner.name, inner.axis, values).outputs, strict=True))
    updates = (*(new[x] for x in op.updates), *copies)
    time = reducing_axis(op.scan_axis.name, op.scan_axis.extent, op.scan_axis.begin)
    return Scan(op.name, (time,), (), tuple(starts), tuple(states), updates)


class StepFunction:
    """A scan's steps as ordinary stages, which compute row u of `after` from row u of `before`.

    `before` and `after` have a tensor for each float state. `placeholders` stand for the
    derivatives of `before`.
    """

    def __init__(self, op: Scan) -> None:
        self.name, self.first, self.count = op.name, op.scan_axis.begin, op.scan_axis.extent
        if (as_int(self.first) or 0) < 1:
            raise LoopwrightError(
                f"the derivative of {op.name} needs a fixed number of first rows."
            )
        new: _Renaming = {}
        for state, result in zip(op.states, op.outputs, strict=True):
            u, *rest = axes = self.axes(state)
            new[state] = stage(axes, result(u + self.first - 1, *rest), f"{result.name}.before")
        for inner in op.body_ops:
            assert isinstance(inner, Compute)
            u, *rest = axes = (spatial_axis("u", self.count), *inner.axis[1:])
            read = partial(self._read_step, new, op.states, u)
            body = (substitute(x, {inner.axis[0]: u + self.first}) for x in inner.body)
            outputs = Compute(inner.name, axes, tuple(rewrite_loads(x, read) for x in body)).outputs
            new.update(zip(inner.outputs, outputs, strict=True))
        self.floats = [n for n, x in enumerate(op.states) if x.type.is_float]
        self.before = [new[op.states[n]] for n in self.floats]
        self.after = [new[op.updates[n]] for n in self.floats]
        self.placeholders = [placeholder(x.shape, x.type, x.name) for x in self.before]
        self.stages = [x.op for n, x in enumerate(new.values()) if n >= len(op.states)]

    def axes(self, like: Tensor, count: Expr | None = None) -> tuple[Axis, ...]:
        time = spatial_axis("u", self.count if count is None else count)
        return (time, *axes_over(like.extents)[1:])

    def _read_step(self, new: _Renaming, states: Sequence[Tensor], u: Axis, load: Load) -> Expr:
        """Redirects a load of a state, or of a stage in the body, to row `u` of its new tensor."""
        if load.source not in new:
            return load
        row, *rest = load.indices
        if as_int(Linear.of(row - u - self.first).expr()) != -(load.source in states):
            raise LoopwrightError(
                f"the derivative of {self.name} needs each step to read its states a constant "
                f"number of rows back, up to {_MOST_ROWS}, and other stages only in its own row."
            )
        return new[load.source](u, *rest)

    def as_scan(
        self, inits: Sequence[Tensor], updates: Sequence[Tensor], heads: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Returns a scan of `updates`, in which a placeholder stands for its state's last row.

        Row 0 is the init, and row t is step t - 1 of the update. With `heads`, the scan runs
        backwards: row t is step count - t, and each placeholder adds that step's row of its head.
        """
        length = Linear.of(self.count + 1).expr()
        states = [placeholder((length, *x.shape[1:]), x.type, x.name) for x in self.placeholders]
        copies = [copy_of(x, f"{x.name}.next") for x in updates]
        new: _Renaming = dict(zip(self.placeholders, states, strict=True))
        head_of: _Renaming = dict(zip(self.placeholders, heads, strict=False))

        def read(t: Axis, load: Load) -> Expr:
            if load.source not in new:
                return load
            row, *rest = load.indices
            value = new[load.source](t - 1 if load.source in self.placeholders else t, *rest)
            head = head_of.get(load.source)
            return value + head(row + self.first, *rest) if head else value

        for op in operations(copies):
            if op not in copies and not any(x in new for x in op.input_tensors):
                continue
            if not isinstance(op, Compute):
                raise LoopwrightError(f"the derivative of {self.name} would need a scatter in it.")
            t = spatial_axis("t", length)
            step = {op.axis[0]: self.count - t if heads else t - 1}
            body = tuple(rewrite_loads(substitute(x, step), partial(read, t)) for x in op.body)
            timed = Compute(op.name, (t, *op.axis[1:]), body)
            new.update(zip(op.outputs, timed.outputs, strict=True))
        found = scan(inits, [new[x.output(0)] for x in copies], states, name=f"{self.name}.carried")
        return list(found) if isinstance(found, tuple) else [found]
