"""The graph's operators: its primitives, and in `derived` the operators that are made of them.

A `Primitive` has a type rule, a meaning in NumPy, and a definition in `te`, which comes from
`loopwright.ops`. Its derivative is in `autodiff/rules.py`. Most new operators need no primitive:
write them in `loopwright/ops/definitions`, and publish them in `derived.py`.
"""

from loopwright.graph.ir.node import OPERATORS
from loopwright.graph.ops import block_products, derived, pointwise, sizes, views  # noqa: F401
from loopwright.ir.sizes import ON_VALUES

OPERATORS.update(pointwise.BY_NAME, matmul=derived.matmul, strided_slice=views.strided_slice)
OPERATORS.update(greater=derived.greater, greater_equal=derived.greater_equal)
OPERATORS.update(of_sizes=sizes.of_sizes)
ON_VALUES.update(OPERATORS)
