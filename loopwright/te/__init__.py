"""Tensor expressions: the language in which operators are written."""

from functools import partial
from typing import TYPE_CHECKING

from loopwright.ir import Program, Tensor
from loopwright.not_offered import raise_missing
from loopwright.schedule import Schedule, Stage, create_schedule
from loopwright.schedule.primitives.intrinsics import wmma
from loopwright.schedule.primitives.threads import thread_axis
from loopwright.te import schedule as schedule
from loopwright.te.derivatives.forward import jvp
from loopwright.te.derivatives.reverse import gradient
from loopwright.te.expressions import (
    abs,
    all,
    any,
    call_extern,
    ceil,
    const,
    cos,
    erf,
    exp,
    expm1,
    floor,
    floordiv,
    floormod,
    fmod,
    if_then_else,
    isnan,
    log,
    log1p,
    log2,
    log10,
    popcount,
    power,
    reinterpret,
    round,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    trunc,
    truncdiv,
    var,
)
from loopwright.te.fast_convolution import winograd
from loopwright.te.reductions import comm_reducer, max, max_value, min, min_value, sum
from loopwright.te.scans import scan
from loopwright.te.scatters import scatter
from loopwright.te.tensors import compute, constant, placeholder, reduce_axis

__all__ = [
    "Program",
    "Schedule",
    "Stage",
    "Tensor",
    "abs",
    "all",
    "any",
    "call_extern",
    "ceil",
    "comm_reducer",
    "compute",
    "const",
    "constant",
    "cos",
    "create_schedule",
    "erf",
    "exp",
    "expm1",
    "floor",
    "floordiv",
    "floormod",
    "fmod",
    "gradient",
    "if_then_else",
    "isnan",
    "jvp",
    "log",
    "log1p",
    "log2",
    "log10",
    "max",
    "max_value",
    "min",
    "min_value",
    "placeholder",
    "popcount",
    "power",
    "reduce_axis",
    "reinterpret",
    "round",
    "rsqrt",
    "scan",
    "scatter",
    "sigmoid",
    "sin",
    "sqrt",
    "sum",
    "tanh",
    "thread_axis",
    "trunc",
    "truncdiv",
    "var",
    "winograd",
    "wmma",
]

# TVM's other spellings.
size_var = var
indexdiv, indexmod, truncmod, nearbyint = floordiv, floormod, fmod, round

if not TYPE_CHECKING:
    __getattr__ = partial(raise_missing, __name__)
