"""The compiler's data: expressions, tensors and loops, with the tools that every level shares."""

from loopwright.ir.expr import Axis, Expr
from loopwright.ir.program import Program
from loopwright.ir.tensor import Operation, Tensor

__all__ = ["Axis", "Expr", "Operation", "Program", "Tensor"]
