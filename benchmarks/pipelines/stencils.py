"""Stencils in time, with repeated edges. Only the last step is kept."""

from benchmarks.pipelines.row import Row, filtered, near, normal
from loopwright import te

STEPS = 100
DIFFUSION = 0.125


def jacobi(A):
    h, w = A.shape
    S = te.placeholder((STEPS + 1, h, w), name="S")

    def step(t, y, x):
        vertical = S[t - 1, near(y - 1, h), x] + S[t - 1, near(y + 1, h), x]
        horizontal = S[t - 1, y, near(x - 1, w)] + S[t - 1, y, near(x + 1, w)]
        return 0.2 * (S[t - 1, y, x] + vertical + horizontal)

    All = te.scan(te.compute((1, h, w), lambda _, y, x: A[y, x]), te.compute(S.shape, step), S)
    return te.compute(A.shape, lambda y, x: All[STEPS, y, x])


def _jacobi(a):
    for _ in range(STEPS):
        a = filtered(a, (0.2, 0.1, 0.2), 0) + filtered(a, (0.2, 0.1, 0.2), 1)
    return a


def heat(A):
    d, h, w = A.shape
    S = te.placeholder((STEPS + 1, d, h, w), name="S")

    def step(t, z, y, x):
        around = sum(
            S[t - 1, near(z + e, d), y, x]
            + S[t - 1, z, near(y + e, h), x]
            + S[t - 1, z, y, near(x + e, w)]
            for e in (-1, 1)
        )
        return S[t - 1, z, y, x] + DIFFUSION * (around - 6 * S[t - 1, z, y, x])

    First = te.compute((1, d, h, w), lambda _, z, y, x: A[z, y, x])
    All = te.scan(First, te.compute(S.shape, step), S)
    return te.compute(A.shape, lambda z, y, x: All[STEPS, z, y, x])


def _heat(a):
    for _ in range(STEPS):
        a = a + DIFFUSION * sum(filtered(a, (1, -2, 1), axis) for axis in range(3))
    return a


ROWS = [
    Row(f"Jacobi 1000x1000, {STEPS} steps", jacobi, normal((1000, 1000)), _jacobi),
    Row(f"heat 96x96x96, {STEPS} steps", heat, normal((96, 96, 96)), _heat),
]
