"""Computes tensors for many values of one placeholder at once, as a Jacobian needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from loopwright.ir.expr import Axis, Expr, Load, Source
from loopwright.ir.tensor import Compute, Scan, Scatter, Tensor, all_inputs, axes_over
from loopwright.ir.visit import rewrite_loads, substitute
from loopwright.te.derivatives.stages import scattered, stage, upstream
from loopwright.te.scans import scan
from loopwright.te.tensors import placeholder


def batched(
    tensors: Sequence[Tensor], seed: Tensor, batch: Sequence[Axis], value: Callable[..., Expr]
) -> list[Tensor]:
    """Recomputes `tensors` with `value(*indices)` in place of the placeholder `seed`.

    `value` depends on the `batch` axes, which come first in the results. In the intermediate stages
    they come last, where they disturb neither a scan's time nor a scatter's order.
    """
    new: dict[Source, Tensor] = {}

    def moved(expr: Expr) -> Expr:
        def read(x: Load) -> Expr:
            if x.source is seed:
                return value(*x.indices)
            return new[x.source](*x.indices, *batch) if x.source in new else x

        return rewrite_loads(expr, read)

    def widened(op: Compute) -> Sequence[Tensor]:
        own = axes_over(x.extent for x in batch)
        body = (substitute(moved(x), dict(zip(batch, own, strict=True))) for x in op.body)
        return Compute(op.name, (*op.axis, *own), tuple(body)).outputs

    for op in upstream(tensors):
        if not any(x is seed or x in new for x in all_inputs(op)):
            continue
        if isinstance(op, Scatter):
            update = [*map(moved, op.body), *batch]
            (base,) = widened(op.starts[0])
            new[op.output(0)] = scattered(base, [*op.axis, *batch], update, op.combine, op.name)
        elif isinstance(op, Scan):
            extents = [x.extent for x in batch]
            new |= {x: placeholder([*x.shape, *extents], x.type, x.name) for x in op.states}
            for inner in op.body_ops:
                new.update(zip(inner.outputs, widened(inner), strict=True))  # type: ignore[arg-type]
            inits = [widened(start)[0] for start in op.starts]
            found = scan(inits, [new[x] for x in op.updates], [new[x] for x in op.states])
            new.update(zip(op.outputs, found if len(inits) > 1 else [found], strict=True))
        elif isinstance(op, Compute):
            new.update(zip(op.outputs, widened(op), strict=True))
    axes = [axes_over(x.extents) for x in tensors]
    pairs = zip(tensors, axes, strict=True)
    return [stage([*batch, *own], moved(x(*own)), x.name) for x, own in pairs]
