"""Element types, and the rule that picks the type of a mixed operation."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import numpy as np

from loopwright.errors import LoopwrightError

__all__ = ["DType", "parse", "promote"]

Kind = Literal["bool", "int", "uint", "float", "bfloat", "index"]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class DType:
    """A scalar type, or a vector of `lanes` scalars. Each type exists once: compare with `is`.

    `index` is the type of axes and of arithmetic on them. It is exact, so the index algebra may
    treat it as the integers, while `int` and `uint` are data and wrap. An index that is stored, or
    that meets data, becomes an int32.
    """

    kind: Kind
    bits: int
    lanes: int
    bytes: int = field(init=False)  # of one lane in memory
    is_float: bool = field(init=False)
    scalar: DType = field(init=False)  # the type of one lane

    def __post_init__(self) -> None:
        object.__setattr__(self, "bytes", max(self.bits // 8, 1))
        object.__setattr__(self, "is_float", self.kind in ("float", "bfloat"))
        object.__setattr__(self, "scalar", self if self.lanes == 1 else self.vector(1))

    @property
    def name(self) -> str:
        """The name of one lane's type, such as "float32"."""
        return self.kind if self.kind in ("bool", "index") else f"{self.kind}{self.bits}"

    @property
    def is_half(self) -> bool:
        """Whether it is float16 or bfloat16."""
        return self.is_float and self.bits == 16

    @property
    def is_signed(self) -> bool:
        return self.kind in ("int", "index")

    @property
    def stored(self) -> DType:
        """The type in which a value is stored: int32 for an index, else the type itself."""
        return INT32 if self is INDEX else self

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of a type that is not a float."""
        if self.is_signed:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    def holds(self, number: int) -> bool:
        """Whether `number` is within the limits of a type that is not a float."""
        low, high = self.limits
        return low <= number <= high

    @property
    def largest(self) -> float:
        """The greatest finite value of a float type."""
        return float.fromhex("0x1.fep127" if self.kind == "bfloat" else _LARGEST[self.bits])

    @property
    def numpy(self) -> np.dtype[Any]:
        """NumPy's dtype for one lane. An index is an int64 there."""
        return _numpy_type("int64" if self.kind == "index" else self.name)

    def vector(self, lanes: int) -> DType:
        """Returns the same element type with that many lanes."""
        return _intern(self.kind, self.bits, lanes)

    def __reduce__(self) -> tuple[object, ...]:
        return _intern, (self.kind, self.bits, self.lanes)

    def __repr__(self) -> str:
        return self.name if self.lanes == 1 else f"{self.name}x{self.lanes}"


@cache
def _intern(kind: Kind, bits: int, lanes: int) -> DType:
    return DType(kind, bits, lanes)


_LARGEST = {16: "0x1.ffcp15", 32: "0x1.fffffep127", 64: "0x1.fffffffffffffp1023"}


@cache
def _numpy_type(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        found: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return found
    return np.dtype(name)


BOOL = _intern("bool", 1, 1)
INDEX = _intern("index", 64, 1)
INT32 = _intern("int", 32, 1)
INT64 = _intern("int", 64, 1)
UINT16 = _intern("uint", 16, 1)
FLOAT16 = _intern("float", 16, 1)
BFLOAT16 = _intern("bfloat", 16, 1)
FLOAT32 = _intern("float", 32, 1)
FLOAT64 = _intern("float", 64, 1)

_INTEGERS = [_intern(kind, bits, 1) for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_FLOATS = [FLOAT16, BFLOAT16, FLOAT32, FLOAT64]
_DATA_TYPES = {dtype.name: dtype for dtype in (BOOL, *_INTEGERS, *_FLOATS)}
_SHORT_NAMES = {"int": "int32", "uint": "uint32", "float": "float32", "uint1": "bool"}


def parse(dtype: object) -> DType:
    """Returns the type that a name such as "float32", or a NumPy dtype, stands for."""
    if isinstance(dtype, DType):
        return dtype
    name = _SHORT_NAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if isinstance(dtype, np.dtype | type):
        name = np.dtype(dtype).name
    if not isinstance(name, str) or name not in _DATA_TYPES:
        raise LoopwrightError(f"unsupported dtype {name!r}. Use one of: {', '.join(_DATA_TYPES)}.")
    return _DATA_TYPES[name]


def promote(a: DType, b: DType) -> DType:
    """Returns the common type of two operands.

    A float beats an integer, then the wider type wins, then the unsigned one.
    """
    if a is b:
        return a
    if a.is_half and b.is_half:  # neither holds the other
        return FLOAT32
    return max(a.stored, b.stored, key=lambda t: (t.is_float, t.bits, t.kind == "uint"))


def loses_sign(a: DType, b: DType) -> bool:
    """Whether `a` is signed, and its common type with `b` is not."""
    return a.is_signed and b.kind == "uint" and promote(a, b) is b
