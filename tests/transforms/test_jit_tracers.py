"""A dry run works on tracers and copies. No function may be able to tell, or be given one."""

import subprocess
import sys
import threading
import types
from collections.abc import Iterable

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np

CONFIG = types.SimpleNamespace(scale=5.0)


def outcome(f, arguments):
    try:
        with numpy.errstate(all="ignore"):
            result = f(*arguments)
    except Exception as error:
        return type(error)
    return type(result), repr(result), getattr(getattr(result, "flags", None), "writeable", None)


def put(k, x):
    k[0] = x[0]
    return k


def masked(x, n):
    (mask := x < n)[0] = False
    return mask


ONES, RATE, BYTES = np.ones(2), np.float64(0.1), np.arange(9, dtype="uint8")
NAN, INF = numpy.nan, numpy.inf

# Each function, and its arguments from each of some values.
CASES = {
    "scalar is no array": (lambda x, s: x * isinstance(s, np.ndarray), lambda _: (ONES, RATE), []),
    "scalar has no length": (lambda x, s: x * hasattr(s, "__len__"), lambda _: (ONES, RATE), []),
    "sum is not iterable": (lambda x: x * isinstance(x.sum(), Iterable), lambda _: (ONES,), []),
    "bool is True": (lambda x: x * (np.allclose(x, x) is True), lambda _: (ONES,), []),
    "scalar type": (lambda x: x * (x.dtype.type is numpy.float64), lambda _: (ONES,), []),
    "namespace": (lambda c: isinstance(c, types.SimpleNamespace), lambda _: (CONFIG,), []),
    "text of a namespace": (lambda c: f"{c}", lambda _: (CONFIG,), []),
    "plain result": (lambda x: numpy.asarray(x * 2), lambda _: (ONES,), []),
    "our result": (lambda x: np.asarray(x), lambda _: (numpy.ones(2),), []),
    "read-only result": (lambda x: x.imag, lambda _: (numpy.ones(2),), []),
    "broadcast scalar": (lambda x: np.broadcast_to(x[0], 3), lambda _: (ONES,), []),
    "constant mask": (masked, lambda v: (BYTES, 256 * v), []),
    "NaN into integers": (put, lambda v: (numpy.zeros(1, int), numpy.array([v * 1.0])), [NAN]),
    "overflow": (put, lambda v: (numpy.zeros(1, "i1"), numpy.array([v])), [300]),
    "weights": (lambda w: np.average(ONES, weights=w), lambda v: (ONES * v,), [0]),
    "cast": (lambda x: x.astype(int), lambda v: (ONES * v,), [NAN, INF, -INF]),
    "narrow cast": (lambda x: x.astype("u1"), lambda v: (ONES * v,), [NAN, INF, -1]),
    "convolve": (lambda k: np.convolve(ONES, k), lambda v: (np.array([1.0, v]),), [INF]),
    "interp": (lambda y: np.interp([0, 1], [0, 1], y), lambda v: (np.array([1.0, v]),), [NAN, INF]),
    "cond": (np.linalg.cond, lambda v: (np.eye(2) * v,), [0]),
}


@pytest.mark.parametrize("name", CASES)
def test_later_calls_are_as_plain_ones(name):
    f, make, rare = CASES[name]
    jitted = lw.jit(f)
    for value in (1, 1, 1, *rare):
        assert outcome(jitted, make(value)) == outcome(f, make(value))


def test_results_of_both_libraries_are_still_replayed():
    f = lw.jit(lambda x: (numpy.asarray(x * 2), x * 3))
    assert all(list(map(type, f(ONES))) == [numpy.ndarray, np.ndarray] for _ in range(3))
    assert "is replayed" in f.explain()


def test_attributes_of_the_jitted_function():
    @lw.jit
    def total(x):
        total.last = x + 1
        return x * getattr(total, "scale", 1)

    @lw.jit
    def keeps(x):
        keeps.last = x + 1

    for total.scale in range(5):
        assert total(ONES)[0] == total.scale
        keeps(ONES * total.scale)
        assert keeps.last[0] == total.scale + 1


def test_waiting_for_another_thread_ends():
    state = {"is_ready": False}

    def f(x):
        while not state["is_ready"]:
            pass
        return x * 2

    threading.Timer(0.5, state.update, kwargs={"is_ready": True}).start()
    assert lw.jit(f)(ONES)[0] == 2


def test_recursion_goes_deep():
    f = lw.jit(lambda x, n: f(x + 1, n - 1) if n else x)
    assert f(ONES, 250)[0] == 251


def test_a_function_that_only_fails_is_not_said_to_be_replayed():
    f = lw.jit(lambda x, i: x[i])
    with pytest.raises(IndexError):
        f(ONES, np.array([5]))
    assert "raised an error" in f.explain()


def test_a_scripts_function_pickles_by_name_and_by_value(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import pickle, subprocess, sys, cloudpickle, loopwright as lw
@lw.jit
def f(x): return x * 2
assert pickle.loads(pickle.dumps(f)) is f
code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(21))"
subprocess.run([sys.executable, "-c", code], input=cloudpickle.dumps(f), check=True)
""")
    assert subprocess.check_output([sys.executable, script]).strip() == b"42"
