"""Defines `te.recurrence`, a tensor that reads its own elements, as a scan over wavefronts.

If D[i, j] reads D[i - 1, j] and D[i, j - 1], no two elements with the same t = i + j read each
other. So they are one step of a scan, in which D[i, j] is S[i + j + 1, i].
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from loopwright.dtypes import INDEX
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import ONE, Apply, Axis, Expr, Load, Op, Source, as_int
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Compute, Tensor, operations, spatial_axis
from loopwright.ir.visit import loads, rewrite, rewrite_loads, substitute
from loopwright.schedule.primitives.bounds_check import check_bounds
from loopwright.te.scans import scan
from loopwright.te.tensors import Shape, axes_for, checked_body, compute, placeholder

_Distance = tuple[int | None, ...]
"""How far back a read looks along each dimension. None if that is not a constant."""


def recurrence(
    shape: Shape, fcompute: Callable[..., Any], dtype: object = "float32", name: str = "recurrence"
) -> Any:
    """Defines the tensor D whose element at (i, j, ...) is `fcompute(D, i, j, ...)`.

    The function may read other elements of D, such as `D[i - 1, j]` and `D[i, j - 1]`, and the
    order of the work follows from those offsets. With a list of dtypes, D is a tuple of tensors,
    and the function returns a value for each. A summed-area table of `X` is

        def area(S, i, j):
            S = te.extend(S)
            return X[i, j] + S[i - 1, j] + S[i, j - 1] - S[i - 1, j - 1]

        te.recurrence(X.shape, area)
    """
    is_several = isinstance(dtype, list | tuple)
    types = dtype if isinstance(dtype, list | tuple) else [dtype]
    names = [f"{name}[{n}]" for n in range(len(types))] if is_several else [name]
    own = tuple(map(partial(placeholder, shape), types, names))
    if not callable(fcompute) or not own:
        raise LoopwrightError(f"{name} needs a function and a dtype, got {fcompute!r}, {dtype!r}.")
    function = partial(fcompute, own if is_several else own[0])
    try:
        axes = axes_for(shape, function, name)
    except LoopwrightError:
        raise LoopwrightError(
            f"the function of {name} must take the tensor itself, and then {own[0].ndim} indices."
        ) from None
    body = _body(function(*axes), own, axes, name)
    distances = {x: _distance(x, axes) for x in loads(*body) if x.source in own}
    if distances:
        wavefront = _Wavefront.of(_weights(distances, axes, name), own[0].extents)
        _require_in_range(Compute(name, axes, checked_body(name, axes, body, keep=True)))
        results = _as_scan([_checked(x, own, axes) for x in body], own, axes, wavefront, name)
    else:
        results = Compute(name, axes, checked_body(name, axes, body, keep=True)).outputs
    return results if is_several else results[0]


def _body(given: object, own: Sequence[Tensor], axes: Sequence[Axis], name: str) -> list[Expr]:
    values = given if isinstance(given, list | tuple) else [given]
    if len(values) != len(own):
        raise LoopwrightError(
            f"the function of {name} gives {len(values)} values, so dtype must list as many types."
        )
    pairs = zip(values, own, strict=True)
    body = [arith.cast(arith.convert(value, x.type), x.type) for value, x in pairs]
    read = (x.source for x in loads(*body) if isinstance(x.source, Tensor))
    for op in operations(tensor.op for tensor in read):
        if any(tensor in own for tensor in op.input_tensors):
            raise LoopwrightError(
                f"{op.name} reads {name} before it is complete.\n"
                f"  Write {op.name} as a Python function of indices, or add it to {name}'s dtypes."
            )
    return [rewrite(value, partial(_as_inequality, Scope().over(axes))) for value in body]


def _as_inequality(scope: Scope, node: Expr) -> Expr:
    """Turns `i == 0` into `i <= 0`, whose other branch has a range that proofs can use."""
    match node:
        case Apply(Op.EQ | Op.NE as op, (a, b)) if a.type is INDEX:
            for low, high in ((a, b), (b, a)):
                if scope.is_nonnegative(Linear.of(high - low)):
                    return high <= low if op is Op.EQ else low < high
    return node


def _distance(element: Load, axes: Sequence[Axis]) -> _Distance:
    forms = (Linear.of(axis - i) for axis, i in zip(axes, element.indices, strict=True))
    return tuple(None if form.terms else form.constant for form in forms)


def _weights(distances: Mapping[Load, _Distance], axes: Sequence[Axis], name: str) -> list[int]:
    """Returns weights w such that each read has a lower sum(w * index) than its reader.

    It finds a nest of loops, each forwards or backwards, that would run the reads first. Then,
    from the innermost loop out, each gets the least weight that serves the reads it carries.
    """
    regular = [d for d in range(len(axes)) if all(x[d] is not None for x in distances.values())]
    steps = {load: [n or 0 for n in distance] for load, distance in distances.items()}
    nest: list[tuple[int, int, list[list[int]]]] = []  # a dimension, its direction, and its reads
    while steps:
        loops = [
            (d, sign, [x for x in steps.values() if x[d]])
            for d in regular
            for sign in (1, -1)
            if min(x[d] * sign for x in steps.values()) >= 0 and any(x[d] for x in steps.values())
        ]
        if not loops:
            raise _unordered(list(steps), axes, name)
        nest.append(max(loops, key=lambda loop: len(loop[2])))
        steps = {load: x for load, x in steps.items() if not x[nest[-1][0]]}
    weights = [0] * len(axes)
    for d, sign, carried in reversed(nest):
        lacking = [(1 - sum(map(int.__mul__, weights, x)), abs(x[d])) for x in carried]
        weights[d] = sign * max(0, *(-(-gap // step) for gap, step in lacking))
    return weights


def _unordered(reads: Sequence[Load], axes: Sequence[Axis], name: str) -> LoopwrightError:
    return LoopwrightError(
        f"no order of the elements computes {' and '.join(f'`{x}`' for x in reads)} before "
        f"`{Load(reads[0].source, tuple(axes))}`, for every element of {name}.\n"
        "  Each read needs an index that is its axis plus or minus a constant other than 0, in a\n"
        "  dimension where every read has a constant offset. The reads must not form a cycle."
    )


def _require_in_range(op: Compute) -> None:
    """Reports a read out of range while it still has the user's indices."""
    if faults := check_bounds(op).faults:
        raise LoopwrightError(faults[0])


def _checked(value: Expr, own: Sequence[Source], axes: Sequence[Axis]) -> Expr:
    """Checks at run time what is not proved in range, since the scan has room past the edges."""

    def checked(element: Load) -> Load:
        if element.source not in own:
            return element
        parts = zip(element.indices, element.source.extents, _distance(element, axes), strict=True)
        indices = (Apply(Op.CHECKED, (i, n)) if is_moved else i for i, n, is_moved in parts)
        return Load(element.source, tuple(indices))

    return simplify(rewrite_loads(value, checked), Scope().over(axes))


@dataclass(frozen=True)
class _Wavefront:
    """A change of coordinates, in which time comes first and takes the place of one dimension."""

    weights: Sequence[int]
    extents: Sequence[Expr]
    dropped: int  # its weight is 1 or -1, so its index follows from time and the other indices

    @staticmethod
    def of(weights: Sequence[int], extents: Sequence[Expr]) -> _Wavefront:
        """Drops the longest dimension that it can, so that most of each step is in use."""
        units = [d for d, weight in enumerate(weights) if abs(weight) == 1]
        dropped = max(reversed(units), key=lambda d: as_int(extents[d]) or math.inf)
        return _Wavefront(weights, extents, dropped)

    @property
    def shape(self) -> tuple[Expr, ...]:
        spans = (abs(w) * n for w, n in zip(self.weights, self.extents, strict=True) if w)
        return (Linear.of(sum(spans, ONE)).expr(), *self.kept(self.extents))

    def kept(self, items: Sequence[Expr]) -> tuple[Expr, ...]:
        return (*items[: self.dropped], *items[self.dropped + 1 :])

    def skewed(self, point: Sequence[Expr]) -> tuple[Expr, ...]:
        """Returns where the scan keeps an element. Row 0 is its init, which nothing reads."""
        parts = zip(self.weights, point, self.extents, strict=True)
        time = sum((w * i if w > 0 else w * (i + 1 - n) for w, i, n in parts if w), ONE)
        return (Linear.of(time).expr(), *self.kept(point))

    def unskewed(self, place: Sequence[Expr]) -> list[Expr]:
        """Inverts `skewed`. The dropped index may be out of range."""
        time, *point = place
        point.insert(self.dropped, arith.convert(0))
        missing = (time - self.skewed(point)[0]) * self.weights[self.dropped]
        point[self.dropped] = Linear.of(missing).expr()
        return point


def _as_scan(
    body: Sequence[Expr], own: Sequence[Tensor], axes: Sequence[Axis], front: _Wavefront, name: str
) -> tuple[Tensor, ...]:
    states = {x: placeholder(front.shape, x.type, x.name) for x in own}
    labels = ["t", *(x.name for d, x in enumerate(axes) if d != front.dropped)]
    place = tuple(map(spatial_axis, labels, front.shape))
    point = front.unskewed(place)
    inside = arith.in_range([point[front.dropped]], [front.extents[front.dropped]])

    def from_state(element: Load) -> Load:
        state = states.get(element.source)  # type: ignore[call-overload]
        return element if state is None else Load(state, front.skewed(element.indices))

    moved = (substitute(value, dict(zip(axes, point, strict=True))) for value in body)
    values = [arith.guarded([inside], rewrite_loads(x, from_state)) for x in moved]
    values = [simplify(value, Scope()) for value in values]
    step = Compute(f"{name}.step", place, checked_body(f"{name}.step", place, values, keep=True))
    inits = [
        compute((1, *front.shape[1:]), lambda *_, x=x: arith.const(0, x.type), f"{name}.init")
        for x in own
    ]
    rows = scan(inits, step.outputs, list(states.values()), name=f"{name}.scan")
    elements = (Load(x, front.skewed(axes)) for x in (rows if len(own) > 1 else [rows]))
    return Compute(name, tuple(axes), tuple(elements)).outputs
