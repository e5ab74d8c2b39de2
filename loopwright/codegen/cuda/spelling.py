"""Spells names, types and literals in CUDA C."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from loopwright.codegen.export.header import is_free
from loopwright.dtypes import BFLOAT16, BOOL, FLOAT32, DType, parse
from loopwright.ir.functions import FUNCTIONS

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_OTHERS = {
    "bool": "bool",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
}
# What CUDA declares, and what may be a macro in the headers that nvcc includes.
_TAKEN = re.compile(
    r"(thread|block)Idx|(block|grid)Dim|warpSize|(lw_|cuda).*|math_errhandling"
    r"|[A-Z][A-Z0-9_]{2,}|(M_[A-Z0-9]|[LP]_(tmp|cter|cuser)|HUGE|FP_).*"
    + "".join(f"|{function.c}f?" for function in FUNCTIONS.values() if function.c)
)


class Identifiers:
    """Gives each object a unique C identifier, as close to the name that it asks for as is safe."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._given: dict[object, str] = {}
        self._taken = dict.fromkeys(reserved, 1)

    def __call__(self, owner: object, wanted: str) -> str:
        if owner not in self._given:
            base = re.sub(r"[\W_]+", "_", _shortened(wanted), flags=re.ASCII).strip("_")[:60]
            base = base if re.match("[A-Za-z]", base) else f"t{base}"
            name = base = base if is_free(base) and not _TAKEN.fullmatch(base) else f"my_{base}_"
            while name in self._taken:
                name = f"{base.rstrip('_')}_{self._taken[base]}"
                self._taken[base] += 1
            self._given[owner], self._taken[name] = name, 1
        return self._given[owner]


def _shortened(name: str) -> str:
    """Abbreviates a loop's name: `i.j.fused.outer.inner` becomes `i.j.oi`."""
    name = name.replace(".fused", "")
    return re.sub(r"(\.(outer|inner)){2,}", lambda x: "." + re.sub(r"\.(.)\w+", r"\1", x[0]), name)


def type_of(dtype: DType) -> str:
    if dtype.name in _OTHERS:
        return _OTHERS[dtype.name]
    sign = "signed " * (dtype.bits == 8) if dtype.is_signed else "unsigned "
    return sign + _INTEGERS[dtype.bits]


def literal(value: bool | int | float, dtype: DType) -> str:
    """Returns a C expression with exactly that value and that type."""
    if dtype is BOOL:
        return "true" if value else "false"
    if dtype.is_float:
        number = dtype.numpy.type(value)
        bits = int(number.view(f"u{dtype.bytes}"))
        if dtype.is_half:
            kind = "bfloat16" if dtype is BFLOAT16 else "half"
            return f"__ushort_as_{kind}({bits:#x} /* {number} */)"
        if math.isfinite(value):
            return f"{number!s}{'f' * (dtype is FLOAT32)}"
        suffix = literal(0, parse(f"uint{dtype.bits}"))[1:]
        return f"lw_bitcast<{type_of(dtype)}>({bits:#x}{suffix} /* {number} */)"
    if dtype.bits < 32:
        return f"({type_of(dtype)}){value}"
    suffix = "u" * (not dtype.is_signed) + "LL" * (dtype.bits == 64)
    is_least = dtype.is_signed and value == dtype.limits[0]  # C reads -n as -(n), which overflows
    return f"({value + 1}{suffix} - 1)" if is_least else f"{value}{suffix}"
