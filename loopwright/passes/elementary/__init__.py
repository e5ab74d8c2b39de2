"""exp, log, sin and the like, written as arithmetic without branches so that they vectorize.

Each function takes float32 or float64. NaN needs no test of its own: it passes through every clamp
and polynomial. No result depends on a multiply-add being fused, as some CPUs have none.
"""

from collections.abc import Callable

from loopwright.ir.expr import Expr, Op
from loopwright.passes.elementary import exponentials, logarithms, trigonometry

EXPANSIONS: dict[Op, Callable[..., Expr]] = {
    Op.EXP: exponentials.exp,
    Op.EXP2: exponentials.exp2,
    Op.EXPM1: exponentials.expm1,
    Op.SINH: exponentials.sinh,
    Op.COSH: exponentials.cosh,
    Op.TANH: exponentials.tanh,
    Op.SIGMOID: exponentials.sigmoid,
    Op.ERF: exponentials.erf,
    Op.LOG: logarithms.log,
    Op.LOG1P: logarithms.log1p,
    Op.LOG2: logarithms.log2,
    Op.LOG10: logarithms.log10,
    Op.SIN: trigonometry.sin,
    Op.COS: trigonometry.cos,
    Op.TAN: trigonometry.tan,
    Op.ASIN: trigonometry.asin,
    Op.ACOS: trigonometry.acos,
    Op.ATAN: trigonometry.atan,
    Op.ATAN2: trigonometry.atan2,
    Op.HYPOT: trigonometry.hypot,
}
