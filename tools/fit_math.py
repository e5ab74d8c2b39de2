"""Fits the polynomials of the float32 math functions, and writes them into the package.

    python tools/fit_math.py

`python -m benchmarks --only accuracy` then measures the functions.
"""

import math
from pathlib import Path

import numpy as np

OUTPUT = Path(__file__).parents[1] / "loopwright" / "passes" / "coefficients.py"
LN2 = math.log(2)
erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def minimax(basis, wanted):
    """Returns the coefficients with the least maximum error, by Lawson's algorithm."""
    emphasis = np.ones(len(wanted))
    for _ in range(300):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], wanted * root, rcond=None)[0]
        emphasis *= np.abs(basis @ solution - wanted) + 1e-30
        emphasis /= emphasis.sum()
    return solution


def fit(low, high, terms, value, weight, dtype=np.float32):
    """Fits a polynomial to `value`. Each coefficient is rounded before the next ones are fitted."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos((np.arange(4000) + 0.5) * np.pi / 4000)
    basis = np.vander(x, terms, increasing=True) * weight(x)[:, None]
    wanted, found = value(x) * weight(x), []
    for n in range(terms):
        found.append(dtype(minimax(basis[:, n:], wanted)[0]))
        wanted = wanted - basis[:, n] * found[-1]
    return found, np.abs(wanted).max()


def of_square(function):
    return lambda s: function(np.sqrt(s))


FITS = {
    "EXP": (
        "exp(r) = 1 + r * P(r), for r in [0, ln 2]",
        fit(0, LN2, 5, lambda r: np.expm1(r) / r, lambda r: r),
    ),
    "EXPM1": (
        "exp(r) - 1 = r + r * r * P(r), for r in [0, ln 2]",
        fit(0, LN2, 5, lambda r: (np.expm1(r) - r) / r**2, lambda r: r**2 / np.expm1(r)),
    ),
    "LOG": (
        "log(1 + f) = f + f * f * P(f), for 1 + f in [sqrt(1/2), sqrt(2)]",
        fit(
            0.5**0.5 - 1,
            2**0.5 - 1,
            8,
            lambda f: (np.log1p(f) - f) / f**2,
            lambda f: np.abs(f**2 / np.log1p(f)),
        ),
    ),
    "ERF_NEAR": (
        "erf(x) = x + x * P(x * x), for x in [0, 1]",
        fit(0, 1, 7, of_square(lambda x: erf(x) / x - 1), of_square(lambda x: x / erf(x))),
    ),
    "ERF_FAR": (
        "erf(1 + u) = 1 - P(u) ** 4, for u in [0, 3]",
        fit(0, 3, 8, lambda u: erfc(1 + u) ** 0.25, lambda u: 4 * erfc(1 + u) ** 0.75 + 1e-5),
    ),
    "SIN": (
        "sin(r) = r * (1 + r * r * P(r * r)), for r in [0, pi/2], in float64",
        fit(
            0,
            (math.pi / 2) ** 2,
            4,
            of_square(lambda r: (np.sin(r) / r - 1) / r**2),
            of_square(lambda r: r**3 / np.sin(r)),
            np.float64,
        ),
    ),
}

lines = ['"""Polynomials P, the constant term first. `tools/fit_math.py` writes this file."""']
for name, (meaning, (coefficients, error)) in FITS.items():
    lines += ["", f"# {meaning}. The fit's error is {error:.1e}.", f"{name} = ("]
    lines += [*(f"    {float(str(c))!r}," for c in coefficients), ")"]
OUTPUT.write_text("\n".join(lines) + "\n")
