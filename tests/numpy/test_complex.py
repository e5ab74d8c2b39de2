"""Complex arrays, Fourier transforms and `eig`, against NumPy and finite differences."""

import numpy
import pytest
import scipy.linalg
import scipy.special

import loopwright as lw
import loopwright.numpy as np
import loopwright.scipy

UFUNCS = """
negative square conjugate reciprocal exp exp2 expm1 sqrt log log2 log10 log1p sin cos tan sinh cosh
tanh arcsin arccos arctan arcsinh arccosh arctanh abs angle sign real imag
sum mean cumsum trace prod max min var std tril diff ravel transpose diag flip
fft.fft fft.ifft fft.irfft fft.hfft fft.fft2 fft.ifftn fft.irfft2 fft.fftshift fft.ifftshift
linalg.inv linalg.det linalg.slogdet linalg.eig linalg.eigvals linalg.eigh linalg.eigvalsh
linalg.svd linalg.svdvals linalg.norm
"""
# z is complex and 3 x 3. x is real and 3 x 4, and c is a constant like z.
EXPRESSIONS = """
z * c + x[:, :3] / z - 2j
z**3 + z**-2 + z ** x[0, 0] + 2**z + z**z
x * 1j + 1
x.astype(complex) * (1 + 2j)
np.array([x[0, 0], z[1, 1], 2j])
z.astype("complex128").conj().T[::-1, 1]
z[[0, 2, 0], 1:] * z[0, 0]
z.reshape(9)[numpy.arange(9) % 2 == 0]
np.where(x[:, :3] > 0, z, 1j)
np.maximum(z, c) + np.minimum(z.T, 0.1)
np.concatenate([z, x], 1)
np.pad(z, 1, "reflect") + np.pad(z, 1)
np.roll(z, 1, 0) * np.take(z, [1, 1, 0], axis=1)
np.broadcast_to(z, (2, 3, 3)).prod(axis=(0, 2), keepdims=True)
c @ z @ x
np.einsum("ij,jk,kl->il", z, c, z)
np.vdot(z, z * c) + np.vecdot(z, c) + np.outer(z[0], x[:, 0])
np.convolve(z[0], z[1]) + np.correlate(z[0], z[2], "full")
np.fft.rfft(x), np.fft.rfft(x, 7, 0, "ortho"), np.fft.rfft(x, 3), np.fft.ihfft(x)
np.fft.rfftn(x), np.fft.rfft2(x, (4, 5), norm="forward"), np.fft.fft(x, 2, 0)
np.fft.irfft(z, 5), np.fft.irfft(z, 8, 0, "ortho"), np.fft.irfftn(z, (2, 3), (1, 0))
np.fft.fftn(z, axes=(0, 0, 1)), np.fft.ifft2(z, (5, 2)), np.fft.fftshift(x, 1)
np.linalg.eig(x[:, :3] - x[:, :3].T + numpy.diag([1, 2, 3]) / 9)
np.linalg.eig(x @ x.T + x[:, :3] / 9)
np.linalg.eigh(z, "U")
np.linalg.solve(z, x), np.linalg.solve(x[:, 1:], z[0])
np.linalg.cholesky(z @ z.conj().T + z / 9 + numpy.eye(3))
np.linalg.svd(z @ x + 1j * x, False), np.linalg.svd(x.T @ z + 1j, False)
np.linalg.svd(np.tile(z[:2], 3) + numpy.arange(9), False)
np.linalg.norm(z, "nuc"), np.linalg.norm(z, 2), np.linalg.norm(z, 3, axis=0)
np.linalg.matrix_power(z, -3)
written(np, z, x)
through_views(np, z, x)
scipy.special.erf(z), scipy.special.erfc(z * c)
scipy.linalg.solve_sylvester(z.real, x.T @ x, x), scipy.linalg.solve_banded((2, 0), z.imag, x)
scipy.linalg.solve_banded((1, 1), x + numpy.eye(3)[1, :, None] * 4, x[0])
(z * 0) ** numpy.arange(3) + np.std(x[:, :1], axis=1) + np.std(z[:1], axis=0)
"""
CASES = [f"np.{name}(z)" for name in UFUNCS.split()] + EXPRESSIONS.strip().split("\n")


def written(np, z, x):
    out = np.zeros((3, 4), complex)
    row = out[1]
    out[:, :3] = z
    out[2] = x[0]
    row *= z[0, 0]
    out[[0, 2], 3] += 1j * x[1, :2]
    return out


def through_views(np, z, x):
    out, a = np.zeros((3, 3), complex), x[:, :3] * 1
    out.imag = a
    np.fill_diagonal(out, x[0, :3])
    real = out.real
    out *= z
    out.T.imag[1] += x[1, 1:]
    np.einsum("ii->i", out)[:] *= 2
    np.einsum("ii->i", a)[:] += 1
    np.einsum("ij->ji", a)[0] *= 3
    return real * a, out, np.outer(z[0], z[1], outer := np.zeros((3, 3), complex)), outer


def test_real_if_close_looks_at_the_values():
    for z, slope in ((2 + 0j, 4), (2 + 1j, 4 + 2j)):
        assert lw.jvp(lambda z: np.real_if_close(z) ** 2, [z], [1.0])[1] == slope


def test_a_quotient_by_infinity_is_zero():
    assert lw.vmap(lambda x: 1 / (1 + np.exp(x + 0j)))(np.array([800.0])).tolist() == [0]


def draw(seed):
    rng = numpy.random.default_rng(seed)
    return rng.normal(size=(3, 3, 2)) @ [0.7, 0.7j], rng.normal(size=(3, 4))


def flat(np, result):
    if isinstance(result, tuple):
        return np.concatenate([flat(np, x) for x in result])
    return np.ravel(result)


def function(case, np):
    names = {
        "np": np,
        "numpy": numpy,
        "written": written,
        "through_views": through_views,
        "c": draw(9)[0],
    }
    names["scipy"] = scipy if np is numpy else loopwright.scipy
    return lambda z, x: flat(np, eval(case, {**names, "z": z, "x": x}))


def difference(f, point, direction, step=1e-6):
    ends = (f(*(x + n * step * d for x, d in zip(point, direction, strict=True))) for n in (1, -1))
    return numpy.subtract(*ends) / (2 * step)


def assert_close(got, wanted, tolerance=1e-6):
    numpy.testing.assert_allclose(got, wanted, tolerance, tolerance * (numpy.abs(wanted).max() + 1))


@pytest.mark.parametrize("case", CASES)
def test_values_and_derivatives(case):
    ours, theirs, point, direction = function(case, np), function(case, numpy), draw(0), draw(1)
    value, tangent = lw.jvp(ours, point, direction)
    assert value.dtype == theirs(*point).dtype
    assert_close(value, theirs(*point), 1e-12)
    assert_close(tangent, difference(theirs, point, direction))

    weights = numpy.exp(1j * numpy.arange(value.size))

    def loss(z, x):
        y = ours(z, x)
        return np.real(np.sum(y * (weights + y / 9)))

    def gradient(z, x):
        return flat(np, tuple(lw.grad(loss, [0, 1])(z, x)))

    along = flat(numpy, direction)
    assert_close((gradient(*point) @ along).real, difference(loss, point, direction))
    second = difference(gradient, point, direction)
    assert_close(lw.jvp(gradient, point, direction)[1], second, 1e-5)
    backward = lw.grad(lambda z, x: np.real(gradient(z, x) @ along), [0, 1])(*point)
    assert_close(flat(np, tuple(backward)), second, 1e-5)

    stacks = [numpy.stack(pair) for pair in zip(point, direction, strict=True)]
    assert_close(lw.vmap(gradient)(*stacks), [gradient(*point), gradient(*direction)], 1e-9)


def test_the_convention_is_that_of_jax():
    assert lw.grad(lambda z: np.abs(z) ** 2)(3 + 4j) == pytest.approx(6 - 8j)
    assert lw.grad(np.sin, holomorphic=True)(3 + 4j) == pytest.approx(numpy.cos(3 + 4j))
    assert lw.vjp(lambda z: z * z, 1 + 2j)[1](1j) == (pytest.approx(1j * (2 + 4j)),)
    z = draw(0)[0][0]
    for jacobian in (lw.jacfwd, lw.jacrev):
        assert_close(jacobian(np.exp, holomorphic=True)(z), numpy.diag(numpy.exp(z)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_jitted_gradient_goes_through_a_filter(dtype):
    def loss(x):
        spectrum = np.fft.rfft(x) * np.exp(1j * x[:33])
        assert spectrum.dtype == numpy.result_type(dtype, 1j)
        return np.sum(np.fft.irfft(spectrum) ** 3)

    jitted = lw.jit(lw.grad(loss))
    for seed in range(5):
        x = numpy.random.default_rng(seed).normal(size=64).astype(dtype)
        assert_close(jitted(x), lw.grad(loss)(x), 1e-5)


def test_a_loop_carries_a_complex_state():
    def step(state, x):
        return np.fft.fft(state) * np.exp(1j * x) / 2, np.sqrt(state[0])

    def scanned(z, xs):
        last, ys = lw.scan(step, z, xs)
        return np.sum(np.abs(last)) + np.sum(ys).imag

    def unrolled(z, xs):
        total = 0
        for x in xs:
            z, y = step(z, x)
            total = total + y
        return np.sum(np.abs(z)) + total.imag

    z, xs = draw(0)[0][0], draw(0)[1].T
    for got, wanted in zip(*(lw.grad(f, [0, 1])(z, xs) for f in (scanned, unrolled)), strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda z: z.sum(), "holomorphic=True"),
        (lambda z: np.sort(z).real.sum(), "numpy.sort falls back"),
        (lambda z: np.cov(z).real.sum(), "numpy.cov falls back"),
        (lambda z: np.sum(z, initial=1).real, "numpy.sum falls back"),
        (lambda z: complex(z[0, 0]).real, "would lose the derivative"),
        (lambda z: np.add.at(np.zeros(3, complex), [0], z[0, 0]), "numpy.add.at falls back"),
        (lambda z: np.copyto(numpy.zeros(3), z[0].real), "numpy.copyto falls back"),
        (lambda z: np.zeros(3).fill(z[0, 0]), "needs a complex array"),
        (lambda z: lw.custom_derivative(np.abs)(z).sum(), "only real arrays"),
        (lambda z: lw.scan(lambda s, x: (s + x, None), np.zeros(3), z), "must not be complex"),
        (lambda z: lw.jacfwd(np.abs)(z), "needs real arguments"),
    ],
)
def test_what_has_no_rule_is_refused(f, message):
    with pytest.raises((lw.LoopwrightError, ValueError), match=message):
        lw.grad(f)(draw(0)[0])
