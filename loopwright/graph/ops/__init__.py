"""The primitives: each with its type rule, its meaning in NumPy, and its definition in `te`."""

from loopwright.graph.ir.node import OPERATORS
from loopwright.graph.ops import pointwise, products, views

__all__: list[str] = []

OPERATORS.update({k: v for k, v in vars(pointwise).items() if isinstance(v, pointwise.Pointwise)})
OPERATORS.update(matmul=products.matmul, strided_slice=views.strided_slice)
OPERATORS.update(
    greater=lambda a, b: pointwise.less(b, a), greater_equal=lambda a, b: pointwise.less_equal(b, a)
)
