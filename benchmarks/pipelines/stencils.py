"""Stencils in time, with repeated edges except in FDTD. Only the last step is kept."""

import numpy as np

from benchmarks.pipelines.row import Row, filtered, near, normal
from loopwright import te

STEPS = 100
DIFFUSION = 0.125
FDTD_STEPS = 50
E_RATE, H_RATE = 0.5, 0.7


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


def fdtd(Ex, Ey, Hz, Source):
    """PolyBench's equations. `Source` drives the top row of Ey, and the other edges are fixed."""
    (h, w), steps = Hz.shape, Source.shape[0]
    shape = steps + 1, h, w
    X, Y, Z = (te.placeholder(shape, name=name) for name in "XYZ")

    def next_x(t, y, x):
        change = Z[t - 1, y, x] - Z[t - 1, y, x - 1]
        return te.if_then_else(x > 0, X[t - 1, y, x] - E_RATE * change, X[t - 1, y, x])

    def next_y(t, y, x):
        change = Z[t - 1, y, x] - Z[t - 1, y - 1, x]
        return te.if_then_else(y > 0, Y[t - 1, y, x] - E_RATE * change, Source[t - 1])

    def next_z(t, y, x):
        curl = NextX[t, y, x + 1] - NextX[t, y, x] + NextY[t, y + 1, x] - NextY[t, y, x]
        inside = te.all(y < h - 1, x < w - 1)
        return te.if_then_else(inside, Z[t - 1, y, x] - H_RATE * curl, Z[t - 1, y, x])

    def first(Field):
        return te.compute((1, h, w), lambda _, y, x: Field[y, x])

    def last(All):
        return te.compute((h, w), lambda y, x: All[steps, y, x])

    NextX, NextY = te.compute(shape, next_x), te.compute(shape, next_y)
    updates = [NextX, NextY, te.compute(shape, next_z)]
    return [last(All) for All in te.scan([first(Ex), first(Ey), first(Hz)], updates, [X, Y, Z])]


def _fdtd(*arrays):
    ex, ey, hz, source = map(np.float64, arrays)
    for value in source:
        ey[0] = value
        ey[1:] -= E_RATE * np.diff(hz, axis=0)
        ex[:, 1:] -= E_RATE * np.diff(hz, axis=1)
        hz[:-1, :-1] -= H_RATE * (np.diff(ex[:-1], axis=1) + np.diff(ey[:, :-1], axis=0))
    return ex, ey, hz


ROWS = [
    Row(f"Jacobi 1000x1000, {STEPS} steps", jacobi, normal((1000, 1000)), _jacobi),
    Row(f"heat 96x96x96, {STEPS} steps", heat, normal((96, 96, 96)), _heat),
]
MORE_ROWS = [
    Row(f"FDTD 500x600, {FDTD_STEPS} steps", fdtd, normal(*[(500, 600)] * 3, (FDTD_STEPS,)), _fdtd),
]
