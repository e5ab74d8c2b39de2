"""Under `lw.jit`, an error comes where it would, after all that came before it."""

import math
import warnings

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np

ONES, EYE = numpy.ones(2), numpy.eye(2)


def strictly(x):
    y = np.abs(x)
    with np.errstate(divide="raise"):
        return 1 / y


def warily(x):
    y = np.abs(x)
    with warnings.catch_warnings(action="error"):
        return 1 / y


CASES = {
    "math": (math.sqrt, 1.0, -1.0, ValueError),
    "a Python division": (lambda a: 1.0 / a, 1.0, 0.0, ZeroDivisionError),
    "errstate": (strictly, ONES, 0 * ONES, FloatingPointError),
    "a filter": (warily, ONES, 0 * ONES, RuntimeWarning),
    "an index": (lambda i: np.tanh(ONES)[i], numpy.array([1]), numpy.array([2]), IndexError),
    "an unused one": (
        lambda i: [np.tanh(ONES)[i + 1], 1][1],
        numpy.array([0]),
        numpy.array([1]),
        IndexError,
    ),
    "a power": (lambda n: 2 ** np.negative(n), -numpy.arange(2), numpy.arange(2), ValueError),
    "a factorisation": (
        lambda a: np.linalg.cholesky(a * 1) is None,
        EYE,
        -EYE,
        np.linalg.LinAlgError,
    ),
    "shapes": (lambda x: np.tanh(x) + np.tanh(ONES), ONES, numpy.ones(3), ValueError),
    "a dtype": (lambda x: np.negative(np.abs(x)), ONES, ONES > 0, TypeError),
}


@pytest.mark.parametrize("is_pure", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_it_is_raised_between_the_writes_around_it(case, is_pure):
    use, good, bad, error = CASES[case]
    marks, log = np.zeros(2), []

    @lw.jit
    def f(x):
        marks[0] += 1
        is_pure or log.append(1)
        result = use(x)
        marks[1] += 1
        return result

    for _ in range(3):
        f(good)
    with pytest.raises(error):
        f(bad)
    assert (marks.tolist(), len(log)) == ([4, 3], 0 if is_pure else 4)


def test_a_setting_outside_the_call_counts():
    f = lw.jit(lambda x: 1 / np.abs(x))
    f(ONES), f(ONES)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        f(0 * ONES)
    with warnings.catch_warnings(action="error", category=RuntimeWarning), pytest.raises(Warning):
        f(0 * ONES)


def test_an_except_clause_works_on_every_call():
    @lw.jit
    def factor(a):
        try:
            return np.linalg.cholesky(a)
        except np.linalg.LinAlgError:
            return np.linalg.cholesky(a + 5 * np.eye(2))

    assert [factor(a)[0, 0] for a in (EYE, EYE, EYE, -EYE)] == [1, 1, 1, 2]


def test_a_bad_option_is_an_error_at_once():
    with pytest.raises(lw.LoopwrightError, match="no option speed"):
        lw.jit(abs, speed=9)
    with pytest.raises(lw.LoopwrightError, match="nonsense"):
        lw.jit(abs, target="nonsense")


def test_what_the_compiler_refuses_runs_in_numpy(monkeypatch):
    def refuse(*_, **__):
        raise lw.LoopwrightError("it is too large.")

    monkeypatch.setattr("loopwright.graph.Graph.compile", refuse)
    (f := lw.jit(lambda x: x + 1))(ONES)
    with pytest.warns(lw.EagerWarning, match="too large"):
        assert f(ONES).tolist() == [2, 2]
    assert f(ONES).tolist() == [2, 2]
