"""What NumPy's functions do with complex arrays that a transformation follows.

A function with no rule here falls back to NumPy, and so refuses to lose a derivative.
"""

from loopwright.numpy._complex import elementwise, fourier, linalg, linear  # noqa: F401
