"""The partial derivatives of x ** y in closed form, for all three kinds of differentiation."""

import math
from collections import Counter

import pytest

POINTS = [(4.0, 0.0), (4.0, 1.0), (0.5, 2.0), (1.0, 0.0), (-2.0, 0.0), (-2.0, 3.0)]
POINTS += [(0.0, y) for y in (0.0, 0.5, 1.0, 2.0, 2.5, 3.0, 4.0)]


def assert_partial(found, x, y, places):
    """`places` has a 0 for each derivative by x, and a 1 for each by y.

    One that does not exist must not be finite.
    """
    terms, power = Counter({places.count(1): 1.0}), y  # each is c * x ** power * log(x) ** n
    for _ in range(places.count(0)):
        old, terms = terms, Counter()
        for n, c in old.items():
            terms[n] += c * power
            terms[n - 1] += c * n
        power -= 1
    terms = {n: c for n, c in terms.items() if c}
    if (x < 0 and 1 in places) or (x == 0 and terms and power <= 0 and (power or 1 in places)):
        assert not math.isfinite(found), (x, y, places)
    else:
        log = math.log(x) if x > 0 else 1
        wanted = sum(c * x**power * log**n for n, c in terms.items())
        assert float(found) == pytest.approx(wanted, 1e-5, 1e-6), (x, y, places)
