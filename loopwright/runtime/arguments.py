"""The slow path of a call: it converts each argument, or explains what is wrong with it.

It runs only when the native fast path, in `entry.py`, has declined the arguments.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Mapping, Sequence
from ctypes import CFUNCTYPE, c_void_p
from itertools import islice
from typing import Any, NoReturn

import numpy as np

from loopwright import dtypes
from loopwright.errors import LoopwrightError
from loopwright.runtime.device_views import device_view
from loopwright.runtime.dlpack import host_view
from loopwright.runtime.ndarray import NDArray
from loopwright.runtime.signature import Param, Signature

Array = np.ndarray[Any, Any]

_OVERLAP_EFFORT = 100_000  # the exact test can take exponential time
MISSING = object()


class Arguments:
    """The arguments of one call, checked, and laid out in `slots` as native code takes them.

    An array that is strided, unaligned or byte-swapped is copied, and `write_back` copies outputs
    back. If the outputs are MISSING, this only works out their `shapes`: call `add_outputs` next.
    """

    def __init__(self, signature: Signature, extents_address: int, values: Sequence[Any]) -> None:
        self._signature = signature
        params = signature.params
        if len(values) != len(params):
            names, inputs = ", ".join(x.name for x in params), signature.input_count
            shorter = f" Given only its {inputs} inputs, it returns its outputs."
            raise LoopwrightError(
                f"{signature.name} takes {len(params)} arguments ({names}), got {len(values)}."
                + shorter * (inputs < len(params))
            )
        self.slots = np.zeros(len(params) + len(signature.sizes), np.int64)
        self._given: dict[int, Array] = {}
        for position, (param, value) in enumerate(zip(params, values, strict=True)):
            if param.shape is None:
                self.slots[position] = self._scalar(position, param, value)
            elif value is not MISSING:
                self._given[position] = self._array(position, param, value)
        self._extents = CFUNCTYPE(None, c_void_p, c_void_p)(extents_address)
        self._bind_sizes()
        self.shapes = self._shapes(self.slots)
        self._require_shapes()
        if any(value is MISSING for value in values):
            return
        self._require_separate_outputs()
        self._pass_arrays()

    @property
    def sizes(self) -> dict[str, int]:
        """The value of each symbolic size in this call."""
        values = self.slots[len(self._signature.params) :].tolist()
        return {size.name: n for size, n in zip(self._signature.sizes, values, strict=True)}

    def add_outputs(self, arrays: Mapping[int, Any]) -> None:
        """Completes the call with new arrays of the right `shapes`, which need no checking."""
        self._given.update((n, self._view(n, array)) for n, array in arrays.items())
        self._pass_arrays()

    def _pass_arrays(self) -> None:
        self._passed = {
            position: np.require(array, array.dtype.newbyteorder("="), ["C", "A"])
            for position, array in self._given.items()
        }
        for position, array in self._passed.items():
            self.slots[position] = array.ctypes.data

    def write_back(self) -> None:
        for position, array in self._passed.items():
            given, is_output = self._given[position], self._signature.params[position].is_output
            if is_output and array.ctypes.data != given.ctypes.data:
                given[...] = array

    def _scalar(self, position: int, param: Param, value: Any) -> int:
        """Returns the bits of a scalar's slot: those of a float64, or of a 64-bit integer."""
        dtype = dtypes.parse(param.dtype)
        try:
            number = _as_float(value) if dtype.is_float else _as_integer(value)
        except (TypeError, ValueError, RuntimeError):
            self._refuse(position, f"a number of type {dtype}", type(value).__name__)
        except OverflowError:
            self._refuse(position, f"a number that fits in {dtype}", str(value))
        if not (dtype.is_float or dtype.limits[0] <= number <= dtype.limits[1]):
            self._refuse(position, f"a number that fits in {dtype}", str(number))
        bits = struct.pack("d", number) if dtype.is_float else struct.pack("Q", int(number) % 2**64)
        return int(struct.unpack("q", bits)[0])

    def _array(self, position: int, param: Param, value: Any) -> Array:
        if getattr(value, "is_neg", bool)():  # PyTorch would hand it over without its sign
            if param.is_output:
                self._refuse(position, "a plain tensor, as it is an output", "a negated view")
            value = value.resolve_neg()
        try:
            array = self._view(position, value)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            wanted = f"a {param.dtype} array of shape {param.shape_text}"
            is_array = hasattr(value, "__dlpack__") or "__cuda_array_interface__" in dir(value)
            self._refuse(position, wanted, type(value).__name__ + f" ({error})" * is_array)
        if array.dtype.name != param.dtype:
            self._refuse(position, f"dtype {param.dtype}", array.dtype.name)
        if array.ndim != len(param.shape or ()):
            wanted = f"rank {len(param.shape or ())}, shape {param.shape_text}"
            self._refuse(position, wanted, f"rank {array.ndim}, shape {array.shape}")
        if param.is_output and not array.flags.writeable:
            self._refuse(position, "a writable array, as it is an output", "a read-only one")
        return array

    def _bind_sizes(self) -> None:
        signature = self._signature
        for position, size in enumerate(signature.sizes, len(signature.params)):
            param, dimension = size.param, size.dimension
            if param not in self._given:
                param, dimension = self._other_source(position, size.name)
            self.slots[position] = self._given[param].shape[dimension]

    def _other_source(self, position: int, name: str) -> tuple[int, int]:
        """Returns the (argument, dimension) of an input whose extent is the size `name`.

        This is for a size that is normally read from an output, when the call leaves outputs out.
        It gives the size two unlikely values, and sees which dimension takes both.
        """
        trials = []
        for value in (1_000_003, 77_777_777_777):
            slots = self.slots.copy()
            slots[len(self._signature.params) :], slots[position] = 5, value
            shapes = self._shapes(slots)
            trials.append(
                {(n, d) for n in self._given for d, x in enumerate(shapes[n]) if x == value}
            )
        if not (sources := trials[0] & trials[1]):
            raise LoopwrightError(
                f"{self._signature.name}: no input has the extent {name}, so pass the outputs too."
            )
        return min(sources)

    def _shapes(self, slots: Array) -> dict[int, tuple[int, ...]]:
        """Returns the shape that each array must have, given the scalars and sizes in `slots`."""
        ranks = {
            n: len(x.shape) for n, x in enumerate(self._signature.params) if x.shape is not None
        }
        extents = np.zeros(sum(ranks.values()), np.int64)
        self._extents(slots.ctypes.data, extents.ctypes.data)
        remaining = iter(extents.tolist())
        return {n: tuple(islice(remaining, rank)) for n, rank in ranks.items()}

    def _require_shapes(self) -> None:
        for position, array in self._given.items():
            shape = self.shapes[position]
            param = self._signature.params[position]
            if array.shape != shape:
                symbols = "" if shape == param.shape else f"{param.shape_text}, which here is "
                self._refuse(position, f"shape {symbols}{shape}", str(array.shape))

    def _require_separate_outputs(self) -> None:
        params = self._signature.params
        for position in self._given:
            if params[position].is_output and self._repeats_elements(position):
                self._refuse(position, "an array of its own, as it is an output", "a broadcast one")
            for other in self._given if params[position].is_output else ():
                if other != position and self._overlap(position, other):
                    got = f"one that overlaps argument {other + 1} ({params[other].name})"
                    wanted = "an array of its own, as it is an output"
                    self._refuse(position, wanted, got + _advice(params[position], params[other]))

    def _refuse(self, position: int, wanted: str, got: str) -> NoReturn:
        argument = f"argument {position + 1} ({self._signature.params[position].name})"
        raise LoopwrightError(f"{self._signature.name}: {argument}: expected {wanted}, got {got}.")

    def _view(self, position: int, value: Any) -> Array:
        """Returns a NumPy array over the memory of `value`."""
        if device_view(value) is not None:
            self._refuse(
                position, 'an array on the CPU, as the target is not "cuda"', "one on a GPU"
            )
        if isinstance(value, np.ndarray | NDArray):
            return np.asarray(value)
        return host_view(value) if hasattr(value, "__dlpack__") else np.asarray(memoryview(value))

    def _repeats_elements(self, position: int) -> bool:
        array = self._given[position]
        steps = zip(array.shape, array.strides, strict=True)
        return array.size > 0 and any(extent > 1 and not stride for extent, stride in steps)

    def _overlap(self, first: int, second: int) -> bool:
        a, b = self._given[first], self._given[second]
        try:
            return np.shares_memory(a, b, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True


def _advice(output: Param, other: Param) -> str:
    """Says how to share an array between an output and an input, if they are alike."""
    if not output.is_optional or other.is_output or output[1:3] != other[1:3]:
        return ""
    option = f"in_place={{{output.name}: {other.name}}}"
    return f".\n  To update {other.name}, compile with {option}, and pass its array once"


def _as_float(value: Any) -> float:
    """Converts a number as the native entry does. `float()` would also parse a string."""
    if isinstance(value, np.complexfloating):
        raise TypeError
    return math.ldexp(value, 0)


def _as_integer(value: Any) -> int:
    return int(value) if isinstance(value, np.bool_) else operator.index(value)
