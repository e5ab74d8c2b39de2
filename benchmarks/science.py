"""`vmap`, Hessians and `scan` under `lw.jit`, against the same programs under `jax.jit`."""

import time

import numpy as np

import loopwright as lw
import loopwright.numpy as lnp
from benchmarks.timing import median_seconds

COLUMNS = ["program", "lw.jit, ms", "over jax.jit", "two calls, s"]


def _normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32) / np.float32(
        shape[-1] ** 0.5
    )


def each_example(xp, lib, scan):
    def loss(params, x):
        for w in params:
            x = xp.tanh(x @ w)
        return xp.sum(x**2)

    return lib.vmap(lib.grad(loss), (None, 0)), [[_normal(64, 64)] * 3, _normal(128, 64)]


def hessian(xp, lib, scan):
    def likelihood(w, x):
        return xp.sum(xp.log1p(xp.exp(x @ w))) + xp.sum(w**4)

    return lib.hessian(likelihood), [_normal(100), _normal(1000, 100)]


def ode(xp, lib, scan):
    def loss(w, y):
        def slope(y):
            return xp.tanh(y @ w)

        def step(y, _):
            a = slope(y)
            b = slope(y + 0.005 * a)
            c = slope(y + 0.005 * b)
            return y + (a + 2 * (b + c) + slope(y + 0.01 * c)) / 600, None

        return xp.sum(scan(step, y, None, length=1000)[0] ** 2)

    return lib.grad(loss), [_normal(16, 16), _normal(16)]


def long_scan(xp, lib, scan):
    def loss(w, xs):
        return xp.sum(scan(lambda h, x: (xp.tanh(h @ w + x), xp.sum(h)), xs[0], xs)[1])

    return lib.grad(loss), [_normal(16, 16), _normal(20_000, 16)]


PROGRAMS = {
    "gradients of 128 examples, MLP of 3x64": each_example,
    "Hessian 100x100, 1,000 samples": hessian,
    "gradient of an ODE, 1,000 Runge-Kutta steps": ode,
    "gradient of a scan, 20,000 steps of 16": long_scan,
}


def rows(rounds):
    import jax

    for name, program in PROGRAMS.items():
        (ours, args), (theirs, _) = program(lnp, lw, lw.scan), program(jax.numpy, jax, jax.lax.scan)
        yield [name, *_raced(lw.jit(ours), jax.jit(theirs), args, rounds)]


def _raced(ours, theirs, args, rounds):
    import jax

    own, other = (jax.tree.map(convert, args) for convert in (lnp.array, jax.numpy.array))
    start = time.perf_counter()
    *_, found = ours(*own), ours(*own)
    took = time.perf_counter() - start
    for got, wanted in zip(*map(jax.tree.leaves, (found, theirs(*other))), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-3 * abs(wanted).max())
    calls = {"ours": lambda: ours(*own), "jax": lambda: jax.block_until_ready(theirs(*other))}
    times = median_seconds(calls, rounds)
    return f"{times['ours'] * 1e3:.2f}", f"{times['jax'] / times['ours']:.2f}", f"{took:.1f}"
