"""Fits the polynomials of the math functions, and writes them into the package.

    python tools/fit_math.py

`python -m benchmarks --only accuracy` then measures the functions.
"""

import math
from pathlib import Path

import numpy as np
from numpy.polynomial.chebyshev import chebval, chebvander

OUTPUT = Path(__file__).parents[1] / "loopwright" / "passes" / "elementary" / "coefficients.py"
WIDE = np.longdouble  # the fits for float64 need its extra bits
LN2 = np.log(WIDE(2))
erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def minimax(basis, wanted):
    """Returns the coefficients with the least maximum error, by Lawson's algorithm.

    LAPACK has only float64, so each step solves for a correction to the last.
    """
    emphasis, solution, errors = np.ones(len(wanted)), np.zeros(basis.shape[1], WIDE), wanted
    for _ in range(300):
        root = np.sqrt(emphasis)
        system = (basis * root[:, None]).astype("f8"), (errors * root).astype("f8")
        solution += np.linalg.lstsq(*system, rcond=None)[0]
        errors = wanted - basis @ solution
        emphasis *= np.abs(errors).astype("f8") + 1e-30
        emphasis /= emphasis.sum()
    return solution


def fit(low, high, value, weight, terms, bits):
    """Fits a polynomial to `value`. Each coefficient is rounded before the next ones are fitted.

    Powers of x are nearly dependent, so the terms still open are written as Chebyshev's.
    """
    middle, radius = WIDE(low + high) / 2, WIDE(high - low) / 2
    unit = np.cos((np.arange(4000, dtype=WIDE) + 0.5) * np.pi / 4000)
    x = middle + radius * unit
    wanted, found = value(x) * weight(x), []
    for n in range(terms):
        power = x**n * weight(x)
        series = minimax(chebvander(unit, terms - n - 1) * power[:, None], wanted)
        found.append(np.dtype(f"float{bits}").type(chebval(-middle / radius, series)))
        wanted = wanted - power * found[-1]
    return found, np.abs(wanted).max()


def of_square(function):
    return lambda s: function(np.sqrt(s))


def odd(function, high):
    """The arguments of `fit` for function(x) = x + x ** 3 * P(x * x), with x in [0, high]."""
    value, weight = (lambda x: (function(x) - x) / x**3), (lambda x: x**3 / function(x))
    return 0, high**2, of_square(value), of_square(weight)


# Each has its meaning, the arguments of `fit`, and its number of terms for each width of float.
FITS = {
    "EXP": (
        "exp(r) = 1 + r * P(r), for r in [-ln 2 / 2, ln 2 / 2]",
        (-LN2 / 2, LN2 / 2, lambda r: np.expm1(r) / r, lambda r: np.abs(r) / np.exp(r)),
        {32: 5, 64: 11},
    ),
    "EXPM1": (
        "exp(r) - 1 = r + r * r * P(r), for r in [0, ln 2]",
        (0, LN2, lambda r: (np.expm1(r) - r) / r**2, lambda r: r**2 / np.expm1(r)),
        {32: 5, 64: 11},
    ),
    "EXP2": (
        "2 ** r = 1 + r * P(r), for r in [-1/2, 1/2]",
        (-0.5, 0.5, lambda r: np.expm1(r * LN2) / r, lambda r: np.abs(r) / 2**r),
        {32: 6, 64: 11},
    ),
    "SINH": ("sinh(x) = x + x ** 3 * P(x * x), for x in [0, 1]", odd(np.sinh, 1), {32: 3, 64: 7}),
    "LOG": (
        "log(1 + f) = f + f * f * P(f), for 1 + f in [sqrt(1/2), sqrt(2)]",
        (
            0.5**0.5 - 1,
            2**0.5 - 1,
            lambda f: (np.log1p(f) - f) / f**2,
            lambda f: np.abs(f**2 / np.log1p(f)),
        ),
        {32: 8},
    ),
    "LOG_OF_RATIO": (
        "log((1 + s) / (1 - s)) = 2 * s + s ** 3 * P(s * s), for a ratio in [1, sqrt(2)]",
        (
            0,
            (3 - 8**0.5) ** 2,
            of_square(lambda s: 2 * (np.arctanh(s) - s) / s**3),
            of_square(lambda s: s**3 / (2 * np.arctanh(s))),
        ),
        {64: 7},
    ),
    "ERF_NEAR": (
        "erf(x) = x + x * P(x * x), for x in [0, 1]",
        (0, 1, of_square(lambda x: erf(x) / x - 1), of_square(lambda x: x / erf(x))),
        {32: 7},
    ),
    "ERF_FAR": (
        "erf(1 + u) = 1 - P(u) ** 4, for u in [0, 3]",
        (0, 3, lambda u: erfc(1 + u) ** 0.25, lambda u: 4 * erfc(1 + u) ** 0.75 + 1e-5),
        {32: 8},
    ),
    "ROUGH_SIN": (
        "sin(r) = r + r ** 3 * P(r * r), for r in [0, pi/2], to the precision of float32",
        odd(np.sin, math.pi / 2),
        {64: 4},
    ),
    "SIN": (
        "sin(r) = r + r ** 3 * P(r * r), for r in [0, pi/4]",
        odd(np.sin, math.pi / 4),
        {32: 3, 64: 6},
    ),
    "COS": (
        "cos(r) = 1 + r * r * P(r * r), for r in [0, pi/4]",
        (
            0,
            (math.pi / 4) ** 2,
            of_square(lambda r: -2 * (np.sin(r / 2) / r) ** 2),
            of_square(lambda r: r**2 / np.cos(r)),
        ),
        {32: 4, 64: 7},
    ),
    "ASIN": (
        "asin(x) = x + x ** 3 * P(x * x), for x in [0, 1/2]",
        odd(np.arcsin, 0.5),
        {32: 5, 64: 12},
    ),
    "ATAN": (
        "atan(x) = x + x ** 3 * P(x * x), for x in [0, 1]",
        odd(np.arctan, 1),
        {32: 8, 64: 20},
    ),
}

lines = [
    '"""Polynomials P by the bits of their type, with the constant term first.',
    "",
    "`tools/fit_math.py` writes this file.",
    '"""',
]
for name, (meaning, problem, counts) in FITS.items():
    lines += ["", f"# {meaning}.", f"{name} = {{"]
    for bits, terms in counts.items():
        coefficients, error = fit(*problem, terms, bits)
        lines += [f"    {bits}: (  # the fit's error is {error:.1e}"]
        lines += [*(f"        {float(str(c))!r}," for c in coefficients), "    ),"]
    lines += ["}"]
OUTPUT.write_text("\n".join(lines) + "\n")
