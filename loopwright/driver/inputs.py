"""Generates random inputs for a program, where the user has given none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from loopwright.dtypes import DType
from loopwright.errors import LoopwrightError
from loopwright.ir.evaluate import Array
from loopwright.ir.expr import Cast, Expr, Load, Reduce, Source, Var, size_variable
from loopwright.ir.program import Argument, Program
from loopwright.ir.reference import Reference
from loopwright.ir.tensor import Placeholder, Scatter
from loopwright.ir.visit import loads, nodes

Given = Mapping[Any, Any]
"""Maps input tensors to arrays, and symbolic sizes and scalar arguments to numbers."""

_SIZES = (19, 23, 13, 37)  # for symbolic sizes: distinct primes, so that every split has a tail


def argument_keys(program: Program) -> tuple[Argument, ...]:
    """Returns the arguments, then the sizes. A position here identifies one across processes."""
    return (*program.args, *program.sizes)


def complete(
    program: Program, given: Given | None, rng: np.random.Generator, signed: bool = True
) -> dict[Argument, Array]:
    """Returns a value for every input, scalar and size of `program`."""
    placeholders = [tensor for tensor in program.tensors if isinstance(tensor.op, Placeholder)]
    sizes = [size_variable(extent) for tensor in program.tensors for extent in tensor.extents]
    scalars = [x for x in dict.fromkeys((*sizes, *program.args)) if isinstance(x, Var)]
    values = converted(given or {}, {*placeholders, *scalars})
    for n, var in enumerate(scalars):
        usual = _SIZES[n % len(_SIZES)] if var in set(sizes) else 1.5
        values.setdefault(var, np.asarray(usual).astype(var.type.numpy))
    if negative := [var.name for var in sizes if var is not None and values[var] < 0]:
        raise LoopwrightError(f"{negative[0]} is a size, so it cannot be negative.")
    reference = Reference({var: values[var] for var in scalars})
    limits = _index_limits(program, reference)
    for tensor in placeholders:
        shape = reference.shape(tensor)
        if tensor not in values:
            values[tensor] = array = _random(tensor.type, shape, limits.get(tensor), rng)
            if not signed and tensor not in limits:
                values[tensor] = np.where(array == 0, np.ones_like(array), abs(array))
        elif values[tensor].shape != shape:
            raise LoopwrightError(
                f"the input given for {tensor.name} has shape {values[tensor].shape}, not {shape}."
            )
    return values


def converted(given: Given, wanted: set[Argument]) -> dict[Argument, Array]:
    """Returns the given values as arrays, with the sizes that follow from their shapes."""
    if not isinstance(given, Mapping):
        raise LoopwrightError("inputs must be a dict, such as {A: array, n: 100}.")
    values: dict[Argument, Array] = {}
    for key, value in given.items():
        if key not in wanted:
            raise LoopwrightError(f"{key!r} is not an input, a size or a scalar of this program.")
        try:
            values[key] = array = np.array(value, key.type.numpy, order="C")
        except (TypeError, ValueError, OverflowError) as error:
            raise LoopwrightError(f"the input given for {key.name} is wrong: {error}") from error
        if isinstance(key, Var) and array.ndim:
            raise LoopwrightError(f"the input given for {key.name} must be one number.")
        for extent, length in zip(getattr(key, "extents", ()), array.shape, strict=False):
            if (size := size_variable(extent)) is not None:
                values.setdefault(size, np.asarray(length, size.type.numpy))
    return values


def _index_limits(program: Program, reference: Reference) -> dict[Source, int]:
    """Maps each tensor that holds indices to a bound that is likely to keep them in range."""
    limits: dict[Source, int] = {}

    def limit(index: Expr, extent: int) -> None:
        is_direct = all(isinstance(x, Cast | Load) for x in nodes(index) if x.reads)
        for load in loads(index):
            bound = max(extent, 1) if is_direct else 2
            limits[load.source] = min(limits.get(load.source, bound), bound)

    for op in program.operations:
        written = [Load(op.output(0), op.body[1:])] if isinstance(op, Scatter) else []
        for node in nodes(*op.expressions, *written):
            if isinstance(node, Load) and any(index.reads for index in node.indices):
                for index, extent in zip(node.indices, reference.shape(node.source), strict=True):
                    limit(index, extent)
            elif isinstance(node, Reduce):
                for end in (*node.begins, *node.extents):
                    limit(end, 2)
    return limits


def _random(
    dtype: DType, shape: tuple[int, ...], limit: int | None, rng: np.random.Generator
) -> Array:
    """Returns a random array. Floats are multiples of 1/64, so most sums are exact in any order."""
    if dtype.is_float:
        return np.asarray(rng.integers(-64, 65, shape, np.int8) / np.float32(64), dtype.numpy)
    low, high = (0, limit - 1) if limit else (max(dtype.limits[0], -4), 4)
    return np.asarray(rng.integers(low, min(high, dtype.limits[1]) + 1, shape), dtype.numpy)
