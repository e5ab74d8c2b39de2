"""The inputs that candidates run on, and the outputs that they must give."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from loopwright.ir.evaluate import Array
from loopwright.ir.expr import as_int
from loopwright.ir.program import Program
from loopwright.ir.reference import Reference
from loopwright.ir.tensor import Compute, Tensor

_TERMS_CHECKED = 1 << 22  # of an output that is too slow to evaluate whole
_POISON = 0xFF  # in every byte: a NaN that no arithmetic makes
_TOLERANCE = {4: 1e-4, 8: 1e-10}  # by the bytes of a float, relative to the largest output


def write_case(program: Program, path: Path, seed: int) -> None:
    """Saves random inputs, and the reference's outputs or a sample of them."""
    rng = np.random.default_rng(seed)
    outputs = set(program.outputs)
    inputs = {tensor: _random(tensor, rng) for tensor in program.tensors if tensor not in outputs}
    reference = Reference(inputs)
    read = {tensor for op in program.operations for tensor in op.input_tensors}
    samples: dict[Tensor, tuple[Array, Array]] = {}
    for op in program.operations:
        size = math.prod(reference.shape(op.output(0)))
        if isinstance(op, Compute) and read.isdisjoint(op.outputs) and not reference.is_quick(op):
            count = max(_TERMS_CHECKED // reference.terms(op), 256)
            if size > count:
                positions = _positions(reference.shape(op.output(0)), count, rng)
                values = reference.at(op, positions)
                samples.update((t, (positions, x)) for t, x in zip(op.outputs, values, strict=True))
                continue
        reference.run(op)

    arrays = {}
    for n, tensor in enumerate(program.tensors):
        if tensor in inputs:
            arrays[f"input{n}"] = inputs[tensor]
        elif tensor in samples:
            arrays[f"positions{n}"], arrays[f"output{n}"] = samples[tensor]
        else:
            arrays[f"output{n}"] = reference.arrays[tensor].ravel()
    np.savez(path, allow_pickle=False, **arrays)


def _shape(tensor: Tensor) -> list[int]:
    return [as_int(extent) or 0 for extent in tensor.extents]


def _random(tensor: Tensor, rng: np.random.Generator) -> Array:
    """Floats are multiples of 1/64, so that most sums of products are exact in any order."""
    if tensor.type.is_float:
        steps = rng.integers(-64, 65, _shape(tensor), np.int8)
        return np.asarray(steps.astype(tensor.type.numpy) / 64, tensor.type.numpy)
    low, high = tensor.type.limits
    return np.asarray(
        rng.integers(max(low, -4), min(high, 4) + 1, _shape(tensor)), tensor.type.numpy
    )


def _positions(shape: tuple[int, ...], count: int, rng: np.random.Generator) -> Array:
    """Random elements, many of them near the ends of their axes, where tails go wrong."""
    indices = []
    for extent in shape:
        near_an_end = rng.integers(-min(8, extent), min(2, extent), count) % extent
        indices.append(
            np.where(rng.random(count) < 0.3, near_an_end, rng.integers(0, extent, count))
        )
    return np.asarray(np.ravel_multi_index(indices, shape))


class Case:
    """A saved case, with room for the outputs."""

    def __init__(self, program: Program, path: Path) -> None:
        with np.load(path) as saved:
            self._saved = dict(saved)
        self._tensors = program.tensors
        self._outputs = [n for n in range(len(self._tensors)) if f"output{n}" in self._saved]
        self.arrays = [
            np.empty(_shape(t), t.type.numpy) if n in self._outputs else self._saved[f"input{n}"]
            for n, t in enumerate(self._tensors)
        ]
        floats = [x.type.bytes for op in program.operations for x in op.outputs if x.type.is_float]
        self._tolerance = _TOLERANCE[min(floats, default=8)]

    def poison(self) -> None:
        for n in self._outputs:
            self.arrays[n].reshape(-1).view(np.uint8).fill(_POISON)

    def mismatch(self) -> str | None:
        """What is wrong with the outputs, if anything is."""
        for n in self._outputs:
            tensor, flat = self._tensors[n], self.arrays[n].reshape(-1)
            positions = self._saved.get(f"positions{n}")
            got, wanted = flat if positions is None else flat[positions], self._saved[f"output{n}"]
            if tensor.type.is_float:
                if (flat.view(f"i{flat.itemsize}") == -1).any():
                    return f"part of {tensor.name} was not written"
                is_right = self._is_close(got, wanted)
            else:
                is_right = got == wanted
            if not is_right.all():
                first = int(np.argmin(is_right))
                at = np.unravel_index(
                    first if positions is None else positions[first], _shape(tensor) or 1
                )
                return f"{tensor.name}{list(map(int, at))} is {got[first]}, not {wanted[first]}"
        return None

    def _is_close(self, got: Array, wanted: Array) -> Array:
        with np.errstate(all="ignore"):
            wanted = wanted.astype(got.dtype)
            scale = np.max(np.abs(wanted), where=np.isfinite(wanted), initial=0)
            is_close: Array = np.abs(got - wanted) <= self._tolerance * scale
        if is_close.all():
            return is_close
        return np.asarray(is_close | (got == wanted) | (np.isnan(got) & np.isnan(wanted)))
