"""One row of the table of pipelines, and what the families of rows share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from loopwright import te


@dataclass(frozen=True)
class Row:
    """A peer that has the operation has a function of the same name as `define`."""

    name: str
    define: Callable  # from a placeholder for each input to the output, or a list of them
    draw: Callable  # from a random generator to the input arrays
    expected: Callable  # from the input arrays to the answer, or a list of them
    symbolic_rows: bool = False  # whether the first input's first dimension is left to the call

    def inputs(self):
        return self.draw(np.random.default_rng(0))

    def program(self):
        """The arguments for `lw.compile`: the inputs, and then the outputs."""
        arrays = self.inputs()
        shapes = [x.shape for x in arrays]
        if self.symbolic_rows:
            shapes[0] = te.var("rows"), *shapes[0][1:]
        inputs = list(map(te.placeholder, shapes, (x.dtype.name for x in arrays), "ABCD"))
        return [*inputs, *listed(self.define(*inputs))]

    def check(self, got, expected, who="Loopwright"):
        for own, answer in zip(listed(got), listed(expected), strict=True):
            own = np.asarray(own)
            if answer.dtype.kind == "i":
                tolerance = 0
            else:  # a byte may be rounded either way
                tolerance = 1 if own.dtype == np.uint8 else 1e-4 * abs(answer).max()
            if own.shape != answer.shape or not (abs(own - answer) <= tolerance).all():
                np.testing.assert_allclose(own, answer, 0, tolerance, err_msg=f"{self.name}: {who}")


def listed(values):
    return list(values) if isinstance(values, list | tuple) else [values]


def normal(*shapes):
    """A `draw` for float32 arrays of these shapes."""
    return lambda rng: [rng.standard_normal(shape, np.float32) for shape in shapes]


def float_image(*shape):
    return lambda rng: [rng.random(shape, np.float32) + np.float32(0.1)]


def byte_image(*shape):
    return lambda rng: [rng.normal(128, 40, shape).clip(0, 255).astype(np.uint8)]


def near(i, n):
    """The index nearest to `i` in an axis of length `n`, so that the edges repeat."""
    return te.min(te.max(i, 0), n - 1)


def filtered(x, taps, axis):
    """An array correlated with centred `taps` along `axis`, in float64, with repeated edges."""
    x = np.moveaxis(np.asarray(x, np.float64), axis, 0)
    padded = np.pad(x, [(len(taps) // 2,) * 2] + [(0, 0)] * (x.ndim - 1), "edge")
    return np.moveaxis(sum(w * padded[d : d + len(x)] for d, w in enumerate(taps)), 0, axis)
