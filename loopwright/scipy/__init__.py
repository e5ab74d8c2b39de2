"""The parts of SciPy that models use most, for `lw.grad`, `lw.vmap` and `lw.jit`.

It needs the `scipy` extra. A function with no implementation here falls back to SciPy.
"""

from loopwright.scipy import integrate, linalg, signal, special, stats

__all__ = ["integrate", "linalg", "signal", "special", "stats"]
