"""A test case for a program: its inputs, and the outputs that the reference gives for them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from loopwright.driver.inputs import Given, complete
from loopwright.ir.evaluate import Array
from loopwright.ir.program import Program
from loopwright.ir.reference import Reference
from loopwright.ir.tensor import Compute, Tensor, outside_cells
from loopwright.ir.visit import nodes
from loopwright.runtime.ndarray import aligned_zeros

_TERMS_CHECKED = 1 << 22  # of an output that is too slow to evaluate whole
_POISON = -91  # as the bits of any float, a NaN that no arithmetic makes

# By the narrowest float in the program, and relative to the largest element of an output.
_TOLERANCES = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 1e-4, "float64": 1e-10}


class Case:
    """`arguments` are those of a call, with room for the outputs."""

    def __init__(self, program: Program, arrays: Mapping[str, Array]) -> None:
        """For argument n, `arrays` has its input, or its shape, output and any positions."""
        self._args, self._arrays = program.args, arrays
        self._outputs = [n for n in range(len(self._args)) if f"output{n}" in arrays]
        self.arguments: list[Any] = []
        for n, arg in enumerate(self._args):
            given = None if n in self._outputs else arrays[f"input{n}"].view(arg.type.numpy)
            array = aligned_zeros(arrays[f"shape{n}"] if given is None else given.shape, arg.type)
            array[...] = 0 if given is None else given
            self.arguments.append(array if isinstance(arg, Tensor) else array.item())
        roots = [x for op in program.operations for x in op.expressions]
        floats = (node.type.name for node in nodes(*roots) if node.type.is_float)
        self.tolerance = max((_TOLERANCES[name] for name in floats), default=0.0)

    @staticmethod
    def of(program: Program, given: Given | None, seed: int) -> Case:
        """Inputs that are not `given` are random. An output that is slow to evaluate is sampled."""
        rng = np.random.default_rng(seed)
        inputs = complete(program, given, rng)
        reference = Reference(inputs)
        samples = _evaluate(program, reference, rng)
        arrays = {}
        for n, arg in enumerate(program.args):
            if not isinstance(arg, Tensor) or arg in inputs:
                arrays[f"input{n}"] = inputs[arg]
                continue
            arrays[f"shape{n}"] = np.array(reference.shape(arg), np.int64)
            if arg in samples:
                arrays[f"positions{n}"], arrays[f"output{n}"] = samples[arg]
            else:
                arrays[f"output{n}"] = reference.arrays[arg].ravel()
        return Case(program, arrays)

    @staticmethod
    def load(program: Program, path: Path) -> Case:
        with np.load(path) as saved:
            return Case(program, dict(saved))

    def save(self, path: Path) -> None:
        np.savez(path, allow_pickle=False, **self._arrays)

    @property
    def compared(self) -> int:
        """How many elements `mismatch` compares."""
        return sum(self._arrays[f"output{n}"].size for n in self._outputs)

    def poison(self) -> None:
        for n in self._outputs:
            flat = self.arguments[n].reshape(-1)
            flat.view(f"i{flat.itemsize}").fill(_POISON)

    def mismatch(self) -> str | None:
        """What is wrong with the outputs, if anything is."""
        for n in self._outputs:
            tensor, flat = self._args[n], self.arguments[n].reshape(-1)
            positions = self._arrays.get(f"positions{n}")
            got = flat if positions is None else flat[positions]
            wanted = self._arrays[f"output{n}"].view(flat.dtype)
            if tensor.type.is_float:
                if (flat.view(f"i{flat.itemsize}") == _POISON).any():
                    return f"part of {tensor.name} was not written"
                is_right = self._is_close(got, wanted)
            else:
                is_right = got.view(f"u{got.itemsize}") == wanted.view(f"u{got.itemsize}")
            if not is_right.all():
                first = int(np.argmin(is_right))
                offset = first if positions is None else positions[first]
                at = list(map(int, np.unravel_index(offset, self.arguments[n].shape)))
                return f"{tensor.name}{at} is {got[first]}, not {wanted[first]}"
        return None

    def _is_close(self, got: Array, wanted: Array) -> Array:
        if got.itemsize < 4:
            got, wanted = got.astype(np.float32), wanted.astype(np.float32)
        with np.errstate(all="ignore"):
            scale = np.max(np.abs(wanted), where=np.isfinite(wanted), initial=0)
            is_close: Array = np.abs(got - wanted) <= self.tolerance * scale
        if is_close.all():
            return is_close
        return np.asarray(is_close | (got == wanted) | (np.isnan(got) & np.isnan(wanted)))


def _evaluate(
    program: Program, reference: Reference, rng: np.random.Generator
) -> dict[Tensor, tuple[Array, Array]]:
    """Runs the reference, and returns the positions and values of the outputs that it sampled."""
    read = {tensor for op in program.operations for tensor in op.input_tensors}
    samples: dict[Tensor, tuple[Array, Array]] = {}
    for op in outside_cells(program.operations):
        if isinstance(op, Compute) and read.isdisjoint(op.outputs) and not reference.is_quick(op):
            shape = reference.shape(op.output(0))
            count = max(_TERMS_CHECKED // reference.terms(op), 256)
            if math.prod(shape) > count:
                positions = _positions(shape, count, rng)
                values = reference.at(op, positions)
                samples.update((t, (positions, x)) for t, x in zip(op.outputs, values, strict=True))
                continue
        reference.run(op)
    return samples


def _positions(shape: tuple[int, ...], count: int, rng: np.random.Generator) -> Array:
    """Random elements, many of them near the ends of their axes, where tails go wrong."""
    indices = []
    for extent in shape:
        near_an_end = rng.integers(-min(8, extent), min(2, extent), count) % extent
        indices.append(
            np.where(rng.random(count) < 0.3, near_an_end, rng.integers(0, extent, count))
        )
    return np.asarray(np.ravel_multi_index(indices, shape))
