"""Programs that are mostly loops, under `lw.jit` against plain NumPy.

Such a program has little for a compiler to fuse, so what counts is that `jit` costs it little.
Each takes its NumPy as the first argument.
"""

import os
import tempfile
import time
from unittest import mock

import numpy

import loopwright as lw

COLUMNS = ["program", "arrays", "eager, ms", "five calls, s", "allowed, s", "warm / eager", "tier"]


def cholesky(np, a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - a[i, :i] @ a[i, :i])
    return np.tril(a)


def lu(np, a):
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a


def gram_schmidt(np, a):
    q = np.zeros_like(a)
    for k in range(a.shape[1]):
        q[:, k] = a[:, k] / np.sqrt(np.dot(a[:, k], a[:, k]))
        for j in range(k + 1, a.shape[1]):
            a[:, j] -= q[:, k] * np.dot(q[:, k], a[:, j])
    return q


def substitution(np, a):
    x = np.zeros(len(a))
    for i in range(len(a)):
        x[i] = (1 - a[i, :i] @ x[:i]) / a[i, i]
    return x


def alignment(np, a):
    table = np.zeros((len(a) + 1, len(a) + 1))
    for i in range(len(a)):
        for j in range(len(a)):
            table[i + 1, j + 1] = max(table[i, j] + a[i, j], table[i, j + 1], table[i + 1, j])
    return table


def shortest_paths(np, a):
    for k in range(len(a)):
        a[:] = np.minimum(a, a[:, k, None] + a[k])
    return a


def viterbi(np, a):
    scores = a[0]
    for t in range(1, 4 * len(a)):
        scores = np.max(scores[:, None] * 0.5 + a, axis=0) + a[t % len(a)]
    return scores


def jacobi(np, u):
    change, steps = 1.0, 0
    while change > 1e-2 and steps < 200:
        new = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        change, steps = np.abs(new - u[1:-1, 1:-1]).max(), steps + 1
        u[1:-1, 1:-1] = new
    return u


def gauss_seidel(np, u):
    for _ in range(3):
        for i in range(1, len(u) - 1):
            u[i, 1:-1] += u[i - 1, 1:-1] + u[i + 1, 1:-1] + u[i, 2:]
            for j in range(1, len(u) - 1):
                u[i, j] = (u[i, j] + u[i, j - 1]) / 5
    return u


def heat(np, u):
    v = u.copy()
    for _ in range(50):
        v[1:-1] = u[1:-1] + 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
        u[1:-1] = v[1:-1] + 0.1 * (v[2:] - 2 * v[1:-1] + v[:-2])
    return u


def conjugate_gradients(np, a):
    x, r = np.zeros(len(a)), np.ones(len(a))
    p, size = r.copy(), r @ r
    while size > 1e-26:
        q = a @ p
        step = size / (p @ q)
        x, r = x + step * p, r - step * q
        size, old = r @ r, size
        p = r + size / old * p
    return x


def _noise(n):
    return [numpy.random.default_rng(0).random((n, n))]


def _definite(n):
    (a,) = _noise(n)
    return [a @ a.T / n + numpy.eye(n)]


PROGRAMS = {
    "Cholesky": (cholesky, _definite, 250),
    "LU": (lu, _definite, 500),
    "Gram-Schmidt": (gram_schmidt, _definite, 150),
    "forward substitution": (substitution, _definite, 2000),
    "sequence alignment": (alignment, _noise, 300),
    "shortest paths": (shortest_paths, _noise, 400),
    "Viterbi": (viterbi, _noise, 200),
    "Jacobi until it converges": (jacobi, _noise, 400),
    "Gauss-Seidel": (gauss_seidel, _noise, 200),
    "heat equation": (heat, _noise, 500),
    "conjugate gradients": (conjugate_gradients, _definite, 1000),
}


def rows(words, rounds):
    """Each is timed against itself without `jit`, on NumPy's arrays and on ours."""
    for name, (program, make, size) in PROGRAMS.items():
        for np in (numpy, lw.numpy) if any(word in name for word in words) else ():
            with (
                tempfile.TemporaryDirectory() as cache,
                mock.patch.dict(os.environ, LOOPWRIGHT_CACHE_DIR=cache),
            ):
                kind = "NumPy's" if np is numpy else "ours"
                yield [name, kind, *_race(program, np, make(size), rounds)]


def _race(program, np, arrays, rounds):
    def timed(f):
        given, start = list(map(np.array, arrays)), time.perf_counter()
        result = f(np, *given)
        return time.perf_counter() - start, result

    jitted = lw.jit(program)
    first = sum(timed(jitted)[0] for _ in range(5))
    numpy.testing.assert_allclose(timed(jitted)[1], timed(program)[1], 1e-7, 1e-10)
    eager, warm = numpy.median([(timed(program)[0], timed(jitted)[0]) for _ in range(rounds)], 0)
    tier = "replayed" if "is replayed" in jitted.explain() else "deferred"
    return (
        f"{eager * 1e3:.1f}",
        f"{first:.1f}",
        f"{10 + 10 * eager:.1f}",
        f"{warm / eager:.2f}",
        tier,
    )
