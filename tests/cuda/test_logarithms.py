"""A kernel calls CUDA's own logarithms, whatever its tensors are named."""

import numpy as np
import pytest

from loopwright import te
from tests.cuda.support import plain, run

NAMES = ["expm1", "log1p", "log2", "log10"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_they_match_numpy(dtype):
    a = np.array([1e-9, 0.5, 8, 10], dtype)
    inputs = [te.placeholder(a.shape, dtype, name=name) for name in NAMES]
    outputs = te.compute(a.shape, lambda i: [getattr(te, x.name)(x[i]) for x in inputs])
    got = run(plain(*outputs), [*inputs, *outputs], *[a] * len(NAMES))
    wanted = [getattr(np, name)(a) for name in NAMES]
    np.testing.assert_allclose(got, wanted, 4 * np.finfo(dtype).eps)
