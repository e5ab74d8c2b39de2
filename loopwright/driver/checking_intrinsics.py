"""Compares an intrinsic's implementation with its definition, on random and on extreme tiles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from math import prod

import numpy as np

from loopwright.driver.building import build
from loopwright.driver.case import Case
from loopwright.driver.inputs import Given, complete, converted
from loopwright.errors import LoopwrightError
from loopwright.ir.evaluate import Array
from loopwright.ir.expr import ZERO, Load, index
from loopwright.ir.reference import Reference
from loopwright.ir.stmt import Buffer, Function, Invoke
from loopwright.ir.tensor import Tensor
from loopwright.runtime.ndarray import aligned_copy
from loopwright.schedule.intrinsics.intrinsic import Intrinsic, shape_of
from loopwright.target import Target

_MARGIN = 64  # elements after the output tile, which must stay as they are
_RANDOM_ROUNDS, _MOST_CORNERS = 4, 16
_Tiles = dict[Tensor, Array]


def compare(intrinsic: Intrinsic, inputs: Given | None, target: Target, seed: int) -> list[Case]:
    """Raises an error at the first element that differs. Returns the cases that passed."""
    if intrinsic.implementation is None:
        raise LoopwrightError(
            f"{intrinsic.name} needs a GPU's warp. Check a schedule that uses it."
        )
    given = converted(inputs or {}, set(intrinsic.inputs))
    kernel, cases = build(_one_call(intrinsic), target=target), []
    for tiles in _rounds(intrinsic, np.random.default_rng(seed)):
        case = Case.on(
            intrinsic.step, complete(intrinsic.step, tiles | given, np.random.default_rng(seed))
        )
        before, *operands, after = case.arguments
        padded = aligned_copy(np.resize(before, before.size + _MARGIN))
        margin, copies = (
            padded[before.size :].tobytes(),
            [aligned_copy(x.ravel()) for x in operands],
        )
        kernel(padded, *copies)
        after[...] = padded[: before.size].reshape(before.shape)
        if padded[before.size :].tobytes() != margin:
            raise LoopwrightError(
                f"{intrinsic.name} writes past the end of {intrinsic.output.name}."
            )
        for tensor, old, new in zip(intrinsic.inputs, operands, copies, strict=True):
            if old.tobytes() != new.tobytes():
                raise LoopwrightError(f"{intrinsic.name} writes to its input {tensor.name}.")
        if problem := case.mismatch():
            raise LoopwrightError(_report(intrinsic, problem, case))
        cases.append(case)
    return cases


def _one_call(intrinsic: Intrinsic) -> Function:
    sizes = [prod(shape_of(x)) + _MARGIN * (x is intrinsic.output) for x in intrinsic.tiles]
    pairs = zip(intrinsic.tiles, sizes, strict=True)
    buffers = tuple(Buffer(x.name, x.type, (index(size),)) for x, size in pairs)
    call = Invoke(intrinsic, tuple(Load(x, (ZERO,)) for x in buffers))
    return Function("one_call", buffers, buffers[:1], call)


def _rounds(intrinsic: Intrinsic, rng: np.random.Generator) -> Iterator[_Tiles]:
    """Yields a value for each input and for the running total. Those easiest to read come first."""
    total, inputs = intrinsic.step.tensors[0], intrinsic.inputs
    ends = {x: intrinsic.ranges.get(x) or _extremes(x) for x in (total, *inputs)}

    def small(x: Tensor) -> Array:
        middle = min(max(0, ends[x][0]), ends[x][1])
        return _uniform(x, max(ends[x][0], middle - 4), min(ends[x][1], middle + 4), rng)

    def nonzero() -> _Tiles:
        values = small(total)
        return {total: np.where(values == 0, np.ones_like(values), values)}

    yield nonzero() | {x: small(x) for x in inputs}
    yield nonzero() | {x: _uniform(x, 0, 1, rng) if x.type.is_float else small(x) for x in inputs}
    if (node := intrinsic.definition.reduction) is not None:  # as in the first call of a reduction
        (identity,) = Reference({}).evaluate(node.combiner.identity, {})
        yield {total: np.full(shape_of(total), identity)} | {x: small(x) for x in inputs}
    for corner in itertools.islice(itertools.product(*(ends[x] for x in inputs)), _MOST_CORNERS):
        pairs = zip(inputs, corner, strict=True)
        yield nonzero() | {x: np.full(shape_of(x), end, x.type.numpy) for x, end in pairs}
    for _ in range(_RANDOM_ROUNDS):
        yield nonzero() | {x: _uniform(x, *ends[x], rng) for x in inputs}
        mixed = {x: rng.choice(np.array(ends[x], x.type.numpy), shape_of(x)) for x in inputs}
        yield {total: _uniform(total, *ends[total], rng)} | mixed


def _extremes(tile: Tensor) -> tuple[int, int]:
    """Returns the ends of an integer type. Those of a float are small enough to multiply."""
    if tile.type.is_float:
        most = 16 if tile.dtype == "float16" else 65536
        return -most, most
    return (0, 1) if tile.dtype == "bool" else tile.type.limits


def _uniform(tile: Tensor, low: int, high: int, rng: np.random.Generator) -> Array:
    shape, dtype = shape_of(tile), tile.type.numpy
    if tile.type.is_float:
        return np.asarray(low + (high - low) * rng.integers(0, 257, shape) / 256).astype(dtype)
    return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))


def _report(intrinsic: Intrinsic, problem: str, case: Case) -> str:
    def shown(array: Array) -> str:
        text = np.array2string(array, separator=", ", threshold=32, edgeitems=2)
        return " ".join(text.split())

    before, *operands, _ = case.arguments
    lines = [f"{intrinsic.name} differs from its definition: {problem}."]
    lines += (f"{x.name} = {shown(y)}" for x, y in zip(intrinsic.inputs, operands, strict=True))
    if intrinsic.accumulates:
        name = intrinsic.output.name
        lines.append(f"{name} = {shown(before)} before the call, which must accumulate into it.")
    if any(not x.type.is_float and x.dtype != "bool" for x in intrinsic.inputs):
        lines.append("If the code is right only for some values, declare those with ranges=.")
    return "\n  ".join(lines)
