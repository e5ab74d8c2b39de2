"""A test case for a program: its inputs, and the outputs that the NumPy reference gives for them.

An output element passes if its error is small, relative to its own size and to a typical element's.
Where terms cancel, or a float decides an integer, rounding can cause a larger error. So an element
that fails gets a second chance: it may also differ by as much as the reference itself changes when
every tensor is perturbed by the tolerance.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from loopwright.driver.inputs import Given, argument_keys, complete
from loopwright.dtypes import DType
from loopwright.errors import LoopwrightError
from loopwright.ir import Program, nodes
from loopwright.ir.evaluate import Array
from loopwright.ir.reference import Reference
from loopwright.ir.tensor import Compute, Extern, Tensor, top_level_ops
from loopwright.runtime.ndarray import aligned_zeros

_TERMS_CHECKED = 1 << 22  # the terms to evaluate for an output that is only sampled
_POLE = 1000  # times a typical element, beyond which an unstable one is taken to be at a pole
_POISON = -91  # as the bits of any float, a NaN that no arithmetic makes

# The relative error that is allowed, by the narrowest float in the program.
_TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 1e-4, "float64": 1e-10}


class Expected(NamedTuple):
    """What the reference gives for one output."""

    shape: tuple[int, ...]
    values: Array  # flat
    positions: Array | None  # of those values, if the output is only sampled


class Case:
    """The `arguments` of a test call. Those at the positions in `outputs` are for it to write.

    `inputs` and `outputs` are keyed by position in `argument_keys`, so they can be pickled.
    """

    def __init__(
        self, program: Program, inputs: Mapping[int, Array], outputs: Mapping[int, Expected]
    ) -> None:
        self._program, self._args = program, argument_keys(program)
        self.inputs, self.outputs = inputs, outputs
        self.arguments: list[Any] = []
        for n, arg in enumerate(program.args):
            array = _as_numpy_places((outputs.get(n) or inputs[n]).shape, arg.type)
            array[...] = inputs.get(n, 0)
            self.arguments.append(array if isinstance(arg, Tensor) else array.item())
        roots = [x for op in program.operations for x in op.expressions]
        roots += (x for op in program.operations if isinstance(op, Extern) for x in op.call.tiles)
        floats = (node.type.name for node in nodes(*roots) if node.type.is_float)
        self.tolerance = max((_TOLERANCES[name] for name in floats), default=0.0)

    @staticmethod
    def of(program: Program, given: Given | None, seed: int) -> Case:
        """Makes a test case. Inputs not `given` are random, and positive if needed to avoid NaN."""
        for signed in (True, False):
            rng = np.random.default_rng(seed)
            case = _evaluated(program, complete(program, given, rng, signed), rng)
            if not case._mostly(lambda values: ~np.isfinite(values)):
                return case
        if case._mostly(np.isnan):
            raise LoopwrightError(
                "on these inputs most of an output is NaN, so a wrong answer would go unnoticed.\n"
                "  Give inputs= for which the program makes sense."
            )
        return case

    @staticmethod
    def on(program: Program, inputs: Given) -> Case:
        """Makes a test case of these inputs, which must be complete, whatever they give."""
        return _evaluated(program, inputs, np.random.default_rng(0))

    @property
    def compared(self) -> int:
        """How many elements `mismatch` compares."""
        return sum(x.values.size for x in self.outputs.values())

    def poison(self) -> None:
        """Fills the outputs with a marker, by which `mismatch` spots unwritten elements."""
        for n in self.outputs:
            _bits(self.arguments[n].reshape(-1)).fill(_POISON)

    def mismatch(self) -> str | None:
        """Returns a description of the first error in the outputs, or None."""
        for n, (shape, wanted, positions) in self.outputs.items():
            tensor, flat = self._args[n], self.arguments[n].reshape(-1)
            if tensor.type.is_float and (_bits(flat) == _POISON).any():
                return f"part of {tensor.name} was not written"
            got = flat if positions is None else flat[positions]
            with np.errstate(all="ignore"):
                wrong = self._wrong(n, got, wanted)
            if wrong.size:
                offset = wrong[0] if positions is None else positions[wrong[0]]
                at = list(map(int, np.unravel_index(offset, shape)))
                return f"{tensor.name}{at} is {got[wrong[0]]}, not {wanted[wrong[0]]}"
        return None

    def _wrong(self, n: int, got: Array, wanted: Array) -> Array:
        """Returns the positions at which `got` is too far from `wanted`, in output `n`."""
        differs = _bits(got) != _bits(wanted)
        if self.tolerance and got.dtype.kind == "f":  # rules out most, with no widening or copying
            differs &= ~(abs(got - wanted) < self.tolerance / 2 * abs(wanted))
        wrong = np.flatnonzero(differs)
        if not wrong.size or not self.tolerance:
            return wrong
        is_float, exact = self._args[n].type.is_float, _wide(wanted[wrong])
        gap, room = _gap(_wide(got[wrong]), exact), np.zeros(1)
        if is_float:
            room = self.tolerance * (np.nan_to_num(abs(exact), posinf=0) + 4 * _typical(wanted))
        if (gap <= room).all() and is_float:
            return wrong[:0]
        moves = self._sensitivity[n]
        is_wrong = gap > room + 2 * moves[wrong] + 8 * _typical(moves) * is_float
        # Where a divisor nearly cancels, a huge element has no right digit, and may be any size.
        is_huge = np.isfinite(exact) & (abs(exact) > _POLE * _typical(wanted))
        is_wrong &= ~(is_huge & (2 * moves[wrong] > abs(exact)) & is_float)
        # The perturbation misses a few integers that rounding can flip, so a few may be off by 1.
        is_borderline = not is_float and is_wrong.sum() <= math.ceil(np.count_nonzero(moves) / 500)
        return np.asarray(wrong[is_wrong & (gap > is_borderline)])

    @cached_property
    def _sensitivity(self) -> dict[int, Array]:
        """How far each output element moves when the tensors are perturbed, in either direction."""
        inputs = {self._args[n]: array for n, array in self.inputs.items()}
        positions = {self._args[n]: x.positions for n, x in self.outputs.items()}
        runs = [_perturbed(self._program, inputs, positions, x * self.tolerance) for x in (1, -1)]
        return {
            n: np.maximum(*(_gap(_wide(run[self._args[n]]), _wide(x.values)) for run in runs))
            for n, x in self.outputs.items()
        }

    def _mostly(self, test: Callable[[Array], Array]) -> bool:
        outputs = (_wide(x.values) for x in self.outputs.values())
        return any(2 * np.count_nonzero(test(values)) > values.size for values in outputs)


def _as_numpy_places(shape: tuple[int, ...], dtype: DType) -> Array:
    """Returns zeros that start 16 bytes into a cache line, as NumPy's large arrays do.

    On aligned arrays, the tuner could pick a schedule that is slow on those that users pass.
    """
    skipped = 16 // dtype.bytes
    return aligned_zeros((math.prod(shape) + skipped,), dtype)[skipped:].reshape(shape)


def _bits(values: Array) -> Array:
    return values.view(f"i{values.itemsize}")


def _wide(values: Array) -> Array:
    return values.astype(np.float64)


def _gap(a: Array, b: Array) -> Array:
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))


def _typical(values: Array) -> float:
    """Returns a typical magnitude: the median of the distinct ones, so a fill value counts once."""
    sizes = np.unique(abs(_wide(values[:: values.size // 4099 + 1])))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(sizes[(sizes.size - 1) // 2]) if sizes.size else 0.0


def _evaluated(program: Program, inputs: Given, rng: np.random.Generator) -> Case:
    """Runs the reference, to make a case of `inputs`. A slow output is only sampled."""
    reference = Reference(inputs)
    read = {tensor for op in program.operations for tensor in op.input_tensors}
    positions: dict[Any, Array | None] = {}
    for op in top_level_ops(program.operations):
        if isinstance(op, Compute) and read.isdisjoint(op.outputs) and not reference.is_quick(op):
            shape = reference.shape(op.output(0))
            count = max(_TERMS_CHECKED // reference.terms(op), 256)
            if math.prod(shape) > count:
                positions.update(dict.fromkeys(op.outputs, _positions(shape, count, rng)))
    flat, keys = _perturbed(program, inputs, positions, 0), list(enumerate(argument_keys(program)))
    written = ((n, x) for n, x in keys if isinstance(x, Tensor) and x not in inputs)
    outputs = {n: Expected(reference.shape(x), flat[x], positions.get(x)) for n, x in written}
    return Case(program, {n: inputs[x] for n, x in keys if x in inputs}, outputs)


def _perturbed(
    program: Program, inputs: Given, positions: Mapping[Any, Array | None], share: float
) -> dict[Any, Array]:
    """Returns the flat outputs, with a relative error of about `share` added to each tensor."""
    reference, rng = Reference(inputs), np.random.default_rng(0)
    outputs: dict[Any, Array] = {}
    for op in top_level_ops(program.operations):
        sample = next((positions[x] for x in op.outputs if x in positions), None)
        if isinstance(op, Compute) and sample is not None:
            outputs.update(zip(op.outputs, reference.at(op, sample), strict=True))
            continue
        reference.run(op)
        for tensor in op.outputs:
            array = reference.arrays[tensor]
            outputs[tensor] = array.ravel()
            if share and tensor.type.is_float:
                noise = 1 + share * rng.uniform(-1.5, 1.5, array.shape)
                reference.arrays[tensor] = np.asarray(_wide(array) * noise, array.dtype)
    return outputs


def _positions(shape: tuple[int, ...], count: int, rng: np.random.Generator) -> Array:
    """Picks random flat positions, many of them near the ends of axes, where tails go wrong."""
    indices = []
    for extent in shape:
        near_an_end = rng.integers(-min(8, extent), min(2, extent), count) % extent
        is_near = rng.random(count) < 0.3
        indices.append(np.where(is_near, near_an_end, rng.integers(0, extent, count)))
    return np.asarray(np.ravel_multi_index(indices, shape))
