"""A test case for a program: its inputs, and the outputs that the reference gives for them.

An output is right if it is near the reference, as a share of its own size and of a typical one's.
Where terms cancel, or a float decides an integer, rounding can move it further than that. So one
that fails is given the room by which the reference itself moves when every tensor is disturbed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from loopwright.driver.inputs import Given, complete
from loopwright.errors import LoopwrightError
from loopwright.ir.evaluate import Array
from loopwright.ir.program import Program
from loopwright.ir.reference import Reference
from loopwright.ir.tensor import Compute, Tensor, top_level_ops
from loopwright.ir.visit import nodes
from loopwright.runtime.ndarray import aligned_zeros

_TERMS_CHECKED = 1 << 22  # of an output that is too slow to evaluate whole
_POISON = -91  # as the bits of any float, a NaN that no arithmetic makes

# By the narrowest float in the program.
_TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 1e-4, "float64": 1e-10}


class Case:
    """`arguments` are those of a call, with room for the outputs at the positions `outputs`."""

    def __init__(self, program: Program, arrays: Mapping[str, Array]) -> None:
        """For argument n, `arrays` has its input, or its shape, output and any positions."""
        self._program, self._args, self._arrays = program, program.args, arrays
        self.outputs = [n for n in range(len(self._args)) if f"output{n}" in arrays]
        self.arguments: list[Any] = []
        for n, arg in enumerate(self._args):
            given = None if n in self.outputs else self._saved("input", n)
            array = aligned_zeros(arrays[f"shape{n}"] if given is None else given.shape, arg.type)
            array[...] = 0 if given is None else given
            self.arguments.append(array if isinstance(arg, Tensor) else array.item())
        roots = [x for op in program.operations for x in op.expressions]
        floats = (node.type.name for node in nodes(*roots) if node.type.is_float)
        self.tolerance = max((_TOLERANCES[name] for name in floats), default=0.0)

    @staticmethod
    def of(program: Program, given: Given | None, seed: int) -> Case:
        """Inputs that are not `given` are random, and positive if that keeps the outputs finite."""
        for signed in (True, False):
            rng = np.random.default_rng(seed)
            case = Case(program, _evaluated(program, complete(program, given, rng, signed), rng))
            if not case._mostly(lambda values: ~np.isfinite(values)):
                return case
        if case._mostly(np.isnan):
            raise LoopwrightError(
                "on these inputs most of an output is NaN, so a wrong answer would go unnoticed.\n"
                "  Give inputs= for which the program makes sense."
            )
        return case

    @staticmethod
    def load(program: Program, path: Path) -> Case:
        with np.load(path) as saved:
            return Case(program, dict(saved))

    def save(self, path: Path) -> None:
        np.savez(path, **self._arrays)  # type: ignore[arg-type]

    @property
    def compared(self) -> int:
        """How many elements `mismatch` compares."""
        return sum(self._arrays[f"output{n}"].size for n in self.outputs)

    def poison(self) -> None:
        for n in self.outputs:
            _bits(self.arguments[n].reshape(-1)).fill(_POISON)

    def mismatch(self) -> str | None:
        """What is wrong with the outputs, if anything is."""
        for n in self.outputs:
            tensor, flat = self._args[n], self.arguments[n].reshape(-1)
            if tensor.type.is_float and (_bits(flat) == _POISON).any():
                return f"part of {tensor.name} was not written"
            positions = self._arrays.get(f"positions{n}")
            got, wanted = flat if positions is None else flat[positions], self._saved("output", n)
            with np.errstate(all="ignore"):
                wrong = self._wrong(n, got, wanted)
            if wrong.size:
                offset = wrong[0] if positions is None else positions[wrong[0]]
                at = list(map(int, np.unravel_index(offset, self.arguments[n].shape)))
                return f"{tensor.name}{at} is {got[wrong[0]]}, not {wanted[wrong[0]]}"
        return None

    def _wrong(self, n: int, got: Array, wanted: Array) -> Array:
        """The positions of the elements that are."""
        wrong = np.flatnonzero(_bits(got) != _bits(wanted))
        if not wrong.size or not self.tolerance:
            return wrong
        is_float, exact = self._args[n].type.is_float, _wide(wanted[wrong])
        gap, room = _gap(_wide(got[wrong]), exact), np.zeros(1)
        if is_float:
            room = self.tolerance * (np.nan_to_num(abs(exact), posinf=0) + 4 * _typical(wanted))
        if (gap <= room).all() and is_float:
            return wrong[:0]
        moves = self._moves[n]
        is_wrong = gap > room + 2 * moves[wrong] + 8 * _typical(moves) * is_float
        # Now and then, an element on the edge between two integers is not moved over it.
        is_bad_luck = not is_float and is_wrong.sum() <= math.ceil(np.count_nonzero(moves) / 500)
        return np.asarray(wrong[is_wrong & (gap > is_bad_luck)])

    @cached_property
    def _moves(self) -> dict[int, Array]:
        """How far each element moves, under a disturbance and under its opposite."""
        inputs = {
            x: self._saved("input", n) for n, x in enumerate(self._args) if n not in self.outputs
        }
        inputs.update(zip(self._program.sizes, self._arrays["sizes"], strict=True))
        positions = {self._args[n]: self._arrays.get(f"positions{n}") for n in self.outputs}
        runs = [_disturbed(self._program, inputs, positions, x * self.tolerance) for x in (1, -1)]
        gaps = {
            n: [_gap(_wide(run[self._args[n]]), _wide(self._saved("output", n))) for run in runs]
            for n in self.outputs
        }
        return {n: np.maximum(*pair) for n, pair in gaps.items()}

    def _mostly(self, test: Callable[[Array], Array]) -> bool:
        outputs = (_wide(self._saved("output", n)) for n in self.outputs)
        return any(2 * np.count_nonzero(test(values)) > values.size for values in outputs)

    def _saved(self, role: str, n: int) -> Array:
        return self._arrays[f"{role}{n}"].view(self._args[n].type.numpy)  # a file forgets bfloat16


def _bits(values: Array) -> Array:
    return values.view(f"i{values.itemsize}")


def _wide(values: Array) -> Array:
    return values.astype(np.float64)


def _gap(a: Array, b: Array) -> Array:
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))


def _typical(values: Array) -> float:
    """The median of the distinct sizes, so that the value which fills a mask counts only once."""
    sizes = np.unique(abs(_wide(values[:: values.size // 4099 + 1])))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(sizes[(sizes.size - 1) // 2]) if sizes.size else 0.0


def _evaluated(program: Program, inputs: Given, rng: np.random.Generator) -> dict[str, Array]:
    """The arrays of a case. An output that is slow to evaluate is sampled."""
    reference = Reference(inputs)
    read = {tensor for op in program.operations for tensor in op.input_tensors}
    positions: dict[Any, Array | None] = {}
    for op in top_level_ops(program.operations):
        if isinstance(op, Compute) and read.isdisjoint(op.outputs) and not reference.is_quick(op):
            shape = reference.shape(op.output(0))
            count = max(_TERMS_CHECKED // reference.terms(op), 256)
            if math.prod(shape) > count:
                positions.update(dict.fromkeys(op.outputs, _positions(shape, count, rng)))
    outputs = _disturbed(program, inputs, positions, 0)
    arrays = {"sizes": np.array([inputs[var] for var in program.sizes], np.int64)}
    for n, arg in enumerate(program.args):
        if not isinstance(arg, Tensor) or arg in inputs:
            arrays[f"input{n}"] = inputs[arg]
            continue
        arrays |= {
            f"shape{n}": np.array(reference.shape(arg), np.int64),
            f"output{n}": outputs[arg],
        }
        if (sample := positions.get(arg)) is not None:
            arrays[f"positions{n}"] = sample
    return arrays


def _disturbed(
    program: Program, inputs: Given, positions: Mapping[Any, Array | None], share: float
) -> dict[Any, Array]:
    """The flat outputs, when each element that is read is off by about that share."""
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
    """Random elements, many of them near the ends of their axes, where tails go wrong."""
    indices = []
    for extent in shape:
        near_an_end = rng.integers(-min(8, extent), min(2, extent), count) % extent
        indices.append(
            np.where(rng.random(count) < 0.3, near_an_end, rng.integers(0, extent, count))
        )
    return np.asarray(np.ravel_multi_index(indices, shape))
