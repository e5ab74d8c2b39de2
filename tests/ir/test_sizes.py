"""Each operation, simplification and proof on sizes agrees with Python's ints."""

import itertools
import operator
import os
import pickle
import random
from typing import Any, NamedTuple

import pytest

import loopwright as lw
from loopwright.dtypes import INDEX
from loopwright.errors import SizeError
from loopwright.graph.parser import tokens
from loopwright.ir import sizes
from loopwright.ir.expr import Var
from loopwright.ir.size_expressions import from_expr, to_expr
from loopwright.ir.sizes import Condition, Size, Symbol, size_of, value_at

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 200))
SYMBOLS = [Symbol(name) for name in "abc"]
a, b, c = map(size_of, SYMBOLS)
OPERATIONS = [
    *[(x, x) for x in (operator.add, operator.sub, operator.sub, operator.mul)],
    (sizes.floor_divide, operator.floordiv),
    *[(x, x) for x in (operator.floordiv, operator.mod)],
    (sizes.minimum, min),
    (sizes.maximum, max),
    (lambda x, _: -x,) * 2,
]


class Sample(NamedTuple):
    """A size, and its value at each point by plain arithmetic, or None where that divides by 0."""

    size: Any
    values: list[int | None]


class Maker:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        corners = list(itertools.product((0, 1), repeat=3))
        others = [self.rng.choices([0, 1, 2, 3, 4, 5, 7, 12, 64, 1001], k=3) for _ in range(12)]
        self.points = [dict(zip(SYMBOLS, x, strict=True)) for x in corners + others]
        self.made = []

    def sample(self, depth=3):
        if self.made and self.rng.random() < 0.2:  # shared parts are what simplifies
            return self.rng.choice(self.made)
        if not depth or self.rng.random() < 0.15:
            if self.rng.random() < 0.4:
                number = self.rng.choice([-3, -1, 0, 1, 1, 2, 2, 3, 4, 6, 8])
                return Sample(number, [number] * len(self.points))
            symbol = self.rng.choice(SYMBOLS)
            return Sample(size_of(symbol), [x[symbol] for x in self.points])
        (ours, plain), x = self.rng.choice(OPERATIONS), self.sample(depth - 1)
        y = self.sample(self.rng.randrange(depth))
        divides = plain in (operator.floordiv, operator.mod)
        if divides and y.size == 0:
            return x
        pairs = zip(x.values, y.values, strict=True)
        values = [None if None in p or (divides and not p[1]) else plain(*p) for p in pairs]
        self.made.append(Sample(ours(x.size, y.size), values))
        return self.made[-1]

    def cases(self, *samples):
        """Yields each point where all the samples have values, and then those."""
        rows = zip(self.points, *(x.values for x in samples), strict=True)
        return (row for row in rows if None not in row)


def makers():
    return map(Maker, range(EXAMPLES))


def holds(condition, point):
    return condition.holds_at(point) if isinstance(condition, Condition) else condition


def test_arithmetic_gives_the_values_of_ints():
    for maker in makers():
        x = maker.sample(4)
        for point, value in maker.cases(x):
            assert value_at(x.size, point) == sizes.substitute(x.size, point) == value, (x, point)


def test_bounds_and_proofs_hold_at_every_point():
    for maker in makers():
        size = maker.sample().size
        (low, high), is_proved = sizes.bounds(size), sizes.is_nonnegative(size)
        for value in (value_at(size, x) for x in maker.points):
            assert low <= value <= high, size
            assert value >= 0 or not is_proved, size


def test_comparisons_give_the_answer_or_a_condition_that_does():
    tests = [(x, x) for x in (operator.lt, operator.le, operator.gt, operator.ge)]
    for maker in makers():
        x, y = maker.sample(), maker.sample()
        for ours, plain in [*tests, (sizes.equal, operator.eq)]:
            found = ours(x.size, y.size)
            for point, left, right in maker.cases(x, y):
                assert holds(found, point) == plain(left, right), (x.size, y.size, plain, point)
            if isinstance(found, Condition):
                below, above = found.sides()
                assert above - below == found.slack


def test_equal_forms_are_one_key():
    for maker in makers():
        x, y, z = (maker.sample(2).size for _ in range(3))
        for left, right in [
            ((x + y) * z, z * y + x * z),
            (x - y + y, x),
            (sizes.minimum(x, y), sizes.minimum(y, x)),
            (pickle.loads(pickle.dumps(x)), x),
        ]:
            assert len({left, right}) == 1, (left, right)


def test_exact_division_undoes_a_product():
    for maker in makers():
        x, y = maker.sample(2).size, maker.sample(2).size
        assert sizes.divided(x * y, y) == (None if y == 0 else x)
        assert (quotient := sizes.divided(x, y)) is None or quotient * y == x


def test_substituting_sizes_is_composing():
    for maker in makers():
        outer, inner = maker.sample(), maker.sample(2).size
        inner = sizes.maximum(inner, 0)
        composed = sizes.substitute(outer.size, {SYMBOLS[0]: inner})
        for point in maker.points:
            moved = point | {SYMBOLS[0]: value_at(inner, point)}
            if not divides_by_zero(outer.size, moved):
                assert value_at(composed, point) == value_at(outer.size, moved), (outer, inner)


def divides_by_zero(size, point):
    terms = (x for monomial in sizes.polynomial(size) for x in monomial if type(x) is sizes.Term)
    return any(
        (x.op == "//" and not value_at(x.b, point))
        or divides_by_zero(x.a, point)
        or divides_by_zero(x.b, point)
        for x in terms
    )


def test_text_reads_back_as_the_same_size():
    for maker in makers():
        size = maker.sample(4).size
        assert tokens.Line(tokens.split(sizes.text(size)), {}).size() == size


def test_an_index_expression_has_the_same_values():
    variables = {x: Var(INDEX, x.name) for x in SYMBOLS}
    for maker in makers():
        expression = to_expr((x := maker.sample()).size, variables)
        for point, value in maker.cases(x):
            assert from_expr(expression, {variables[k]: n for k, n in point.items()}.get) == value


def test_the_usual_shapes_simplify():
    assert (a + b) * 64 // 64 == a + b
    assert (2 * a + 1) % 2 == 1
    assert a * b // b == a
    assert sizes.minimum(a, 2**63 - 1) == a
    assert (a // 2 <= a) is ((a + 1) // 2 * 2 >= a) is (sizes.minimum(a, b) <= b) is True
    assert type(a // b) is Size
    assert value_at(a // b, {SYMBOLS[0]: 5, SYMBOLS[1]: 0}) == 0


def test_an_open_condition_has_no_truth_value_and_names_what_breaks_it():
    with pytest.raises(lw.LoopwrightError, match="known only when the graph runs"):
        bool(a < c)
    with pytest.raises(SizeError, match="must have 2 <= a, but a is 1"):
        sizes.substitute(a >= 2, {SYMBOLS[0]: 1})
