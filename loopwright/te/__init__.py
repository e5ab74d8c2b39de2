"""Tensor expressions: the language in which operators are written."""

from loopwright.ir import Program, Tensor
from loopwright.schedule import Schedule, Stage, create_schedule
from loopwright.te.expressions import abs, all, any, const, if_then_else, sqrt
from loopwright.te.reductions import max, max_value, min, min_value, sum
from loopwright.te.tensors import compute, constant, placeholder, reduce_axis

__all__ = [
    "Program",
    "Schedule",
    "Stage",
    "Tensor",
    "abs",
    "all",
    "any",
    "compute",
    "const",
    "constant",
    "create_schedule",
    "if_then_else",
    "max",
    "max_value",
    "min",
    "min_value",
    "placeholder",
    "reduce_axis",
    "sqrt",
    "sum",
]
