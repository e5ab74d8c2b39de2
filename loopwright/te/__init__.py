"""Tensor expressions: the language in which operators are written."""

from functools import partial
from typing import TYPE_CHECKING

from loopwright.ir import Program, Tensor
from loopwright.not_offered import raise_missing
from loopwright.schedule import Schedule, Stage, create_schedule
from loopwright.schedule.intrinsics.catalog import intrinsic, intrinsics
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.schedule.intrinsics.wmma import wgmma, wmma
from loopwright.schedule.primitives.threads import thread_axis
from loopwright.te import expressions
from loopwright.te import schedule as schedule
from loopwright.te.derivatives.forward import jvp
from loopwright.te.derivatives.reverse import gradient
from loopwright.te.edges import extend
from loopwright.te.expressions import *
from loopwright.te.externs import extern
from loopwright.te.fast_convolution import winograd
from loopwright.te.recurrences import recurrence
from loopwright.te.reductions import comm_reducer, max, max_value, min, min_value, sum
from loopwright.te.scans import scan
from loopwright.te.scatters import scatter
from loopwright.te.tensor_intrinsics import decl_tensor_intrin
from loopwright.te.tensors import compute, constant, placeholder, reduce_axis, var

__all__ = [
    "Intrinsic",
    "Program",
    "Schedule",
    "Stage",
    "Tensor",
    "comm_reducer",
    "compute",
    "constant",
    "create_schedule",
    "decl_tensor_intrin",
    "extend",
    "extern",
    "gradient",
    "intrinsic",
    "intrinsics",
    "jvp",
    "max",
    "max_value",
    "min",
    "min_value",
    "placeholder",
    "recurrence",
    "reduce_axis",
    "scan",
    "scatter",
    "sum",
    "thread_axis",
    "var",
    "wgmma",
    "winograd",
    "wmma",
]
__all__ += expressions.__all__

# TVM's other spellings.
size_var = var
indexdiv = floordiv
indexmod = floormod
truncmod = fmod
nearbyint = round

if not TYPE_CHECKING:
    __getattr__ = partial(raise_missing, __name__)
