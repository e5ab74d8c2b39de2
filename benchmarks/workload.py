"""One row of a benchmark: an operator for Loopwright, and the same for each peer that has it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from loopwright import te


@dataclass
class Workload:
    """Each function takes the inputs, then the constants. NumPy's and PyTorch's also take `out`."""

    name: str
    inputs: list[tuple[int, ...]]
    ours: Callable
    torch: Callable
    jax: Callable
    numpy: Callable | None = None
    onnx: str | None = None  # nodes in ONNX's text form, from a, b, c and so on to `out`
    constants: list[tuple[int, ...]] = field(default_factory=list)
    dtype: str = "float32"

    def arrays(self):
        rng = np.random.default_rng(0)
        inputs = [rng.standard_normal(shape, np.float32) for shape in self.inputs]
        weights = [rng.standard_normal(shape, np.float32) / 16 for shape in self.constants]
        return [[x.astype(self.dtype, copy=False) for x in group] for group in (inputs, weights)]

    def program(self):
        inputs = [
            te.placeholder(x, self.dtype, name)
            for name, x in zip("ABCD", self.inputs, strict=False)
        ]
        weights = [te.constant(array, name="W") for array in self.arrays()[1]]
        return [*inputs, self.ours(*inputs, *weights)]
