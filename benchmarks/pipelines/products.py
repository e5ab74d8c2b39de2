"""Products over a triangle, and one whose number of rows is known only at the call."""

import numpy as np

from benchmarks.pipelines.row import Row, normal
from loopwright import te


def lower_half(A):
    n, depth = A.shape
    k = te.reduce_axis((0, depth), name="k")
    return te.compute(
        (n, n), lambda i, j: te.if_then_else(j <= i, te.sum(A[i, k] * A[j, k], axis=k), 0.0)
    )


def solve(L, B):
    """Forward substitution, for each column of `B`."""
    X = te.placeholder(B.shape, name="X")

    def step(i, j):
        k = te.reduce_axis((0, i), name="k")
        return (B[i, j] - te.sum(L[i, k] * X[k, j], axis=k)) / L[i, i]

    First = te.compute((1, B.shape[1]), lambda _, j: B[0, j] / L[0, 0])
    return te.scan(First, te.compute(B.shape, step), X)


def _system(rng, n=1024, columns=256):
    """Small entries under a diagonal of about 1 keep the system well conditioned."""
    square, right = normal((n, n), (n, columns))(rng)
    return [np.tril(square) / n + np.eye(n, dtype=np.float32), right]


def triangular_product(L, B):
    def element(i, j):
        k = te.reduce_axis((0, i + 1), name="k")
        return te.sum(L[i, k] * B[k, j], axis=k)

    return te.compute(B.shape, element)


def _factors(rng, n=1000, columns=800):
    square, right = normal((n, n), (n, columns))(rng)
    return [np.tril(square), right]


def product(A, B):
    k = te.reduce_axis((0, B.shape[0]), name="k")
    return te.compute((A.shape[0], B.shape[1]), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k))


TRIANGLES = [
    Row(
        "lower half of A·Aᵀ, 1000x800",
        lower_half,
        normal((1000, 800)),
        lambda a: np.tril(np.float64(a) @ np.float64(a).T),
    ),
    Row(
        "triangular solve, 1024 by 256 columns",
        solve,
        _system,
        lambda lower, b: np.linalg.solve(np.float64(lower), np.float64(b)),
    ),
]
SYMBOLIC = [
    Row(
        f"symbolic product, {rows}x1024x1024",
        product,
        normal((rows, 1024), (1024, 1024)),
        lambda a, b: np.float64(a) @ np.float64(b),
        symbolic_rows=True,
    )
    for rows in (1, 7, 64, 1000)
]
MORE_ROWS = [
    Row(
        "triangular product, 1000 by 800 columns",
        triangular_product,
        _factors,
        lambda lower, b: np.float64(lower) @ np.float64(b),
    ),
]
