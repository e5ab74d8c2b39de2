"""A kernel calls CUDA's own math functions, whatever its tensors are named."""

import ml_dtypes
import numpy as np
import pytest

from loopwright import te
from tests.cuda.support import plain, run
from tests.te.test_arithmetic import FLOATS

UNARY = "exp2 expm1 log1p log2 log10 sinh cosh tan asin acos atan isinf isfinite".split()  # noqa: SIM905
BINARY = ["atan2", "hypot", "copysign"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", FLOATS)
def test_they_match_numpy(dtype):
    a = np.array([1e-3, -0.5, 0.5, 8, 10, np.inf, np.nan]).astype(dtype)
    inputs = [te.placeholder(a.shape, dtype, name=name) for name in UNARY + BINARY]

    def applied(module, name, x):
        return getattr(module, name)(x, -2) if name in BINARY else getattr(module, name)(x)

    outputs = te.compute(a.shape, lambda i: [applied(te, x.name, x[i]) for x in inputs])
    results = run(plain(*outputs), [*inputs, *outputs], *[a] * len(inputs))
    for x, got in zip(inputs, results, strict=True):
        wanted, eps = applied(np, x.name, a.astype("f8")), float(ml_dtypes.finfo(dtype).eps)
        np.testing.assert_allclose(got.astype("f8"), wanted, 4 * eps, err_msg=x.name)
