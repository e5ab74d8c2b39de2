"""Under `lw.jit`, a function gives what it gives eagerly, whatever it reads, writes or decides."""

import dataclasses
import gc
import json
import math
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np
from tests.numpy.tracing import replayed
from tests.transforms.random_programs import check

close = numpy.testing.assert_allclose
X = numpy.linspace(-1, 2, 6)
SCALE, WEIGHTS = 2.0, numpy.ones(6)


def test_it_has_a_replay_for_each_shape_dtype_and_layout():
    f = lw.jit(lambda x: {"y": np.tanh(x) * 2, "more": (x.sum(), "text", None)})
    assert "not been called" in f.explain()
    for x in (X, X + 1, X[:3], X[:3], X.astype("f4"), X.astype("f4"), X[::-1], X[::-1], X):
        result = f(x)
        close(result["y"], numpy.tanh(x) * 2, 1e-6)
        assert result["y"].dtype == x.dtype and result["more"][1:] == ("text", None)
        assert type(result["more"][0]) is x.dtype.type and "is replayed" in f.explain()
    assert len(f.graphs) == 4


def test_a_training_step_is_one_native_function_that_writes_its_arguments():
    def step(params, x, rate):
        gradients, loss = lw.grad_and_loss(lambda p: np.sum(np.tanh(x @ p["w"] + p["b"]) ** 2))(
            params
        )
        params["w"] -= rate * gradients["w"]
        params["b"] = params["b"] - rate * gradients["b"]
        return loss

    compiled, x = lw.jit(step), X.reshape(2, 3).astype("f4")
    ours, theirs = ({"w": numpy.eye(3, dtype="f4"), "b": np.zeros(3, "f4")} for _ in range(2))
    weights = ours["w"]
    for rate in (0.1, 0.1, 0.1, 0.1):
        close(compiled(ours, x, rate), step(theirs, x, rate), 1e-5)
    close(weights, theirs["w"], 1e-5)
    close(ours["b"], theirs["b"], 1e-5)
    assert ours["w"] is weights and ours["b"].dtype == "float32" and len(compiled.graphs) == 1


def test_a_branch_on_data_goes_its_own_way_each_time():
    def f(x):
        while np.max(x) > 1:
            x = np.tanh(x) * x / 2
        return x * int(x[0] * 9) if x[0] > 0 else -x

    compiled = lw.jit(f)
    for x in [X, -X, X / 4, X, -X, X / 4]:
        close(compiled(x), f(x))


def test_globals_and_closures_are_followed(monkeypatch):
    shift, offsets = 1, np.zeros(6)

    def helper(x):
        return x * SCALE * (WEIGHTS * 2)

    def f(x):
        return helper(x) + shift + offsets

    compiled = lw.jit(f)
    for n in range(12):
        close(compiled(X), f(X))
        monkeypatch.setitem(globals(), "WEIGHTS", X * n)
        monkeypatch.setitem(globals(), "SCALE", n / 3)
        offsets[n % 6] += 1
        shift += n
    assert type(WEIGHTS) is numpy.ndarray


class Adam:
    def __init__(self):
        self.w, self.m, self.v, self.t, self.losses = np.array(X), np.zeros(6), np.zeros(6), 0, 0.0

    def loss(self, w, x):
        self.seen = x
        return np.sum((w * x - 1) ** 2)

    def step(self, x):
        g, loss = lw.grad_and_loss(self.loss)(self.w, x)
        self.t += 1
        self.losses += loss
        self.m = 0.9 * self.m + 0.1 * g
        self.v[:] = 0.99 * self.v + 0.01 * g * g
        self.w -= 0.1 * self.m / (1 - 0.9**self.t) / (np.sqrt(self.v / (1 - 0.99**self.t)) + 1e-8)


def test_an_object_keeps_its_state_as_it_would_eagerly():
    ours, theirs = Adam(), Adam()
    step = lw.jit(ours.step)
    for n in range(12):
        step(X + n)
        theirs.step(X + n)
    for name in ("w", "m", "v", "losses", "seen"):
        close(getattr(ours, name), getattr(theirs, name))
    assert (ours.t, type(ours.t)) == (12, int)


def test_each_call_draws_from_the_same_streams():
    def run(transform):
        np.random.seed(3)
        rng = numpy.random.default_rng(4)

        def f(x):
            noise = np.random.normal(x, 2.0)
            return noise * rng.random(6) if x[0] > 0 else noise

        own = transform(f)
        return [own(x) for x in (X, X, -X, X, -X, -X)]

    close(run(lw.jit), run(lambda f: f))


def test_a_number_acts_as_one():
    def f(x, rate, count):
        assert isinstance(rate, float) and isinstance(count, int)
        return x[:count] * rate * math.sqrt(count)

    compiled, x = lw.jit(f), X.astype("f4")
    for n in (1, 2, 3, 4, 2):
        result = compiled(x, n / 2, n)
        close(result, f(x, n / 2, n), 1e-6)
        assert result.dtype == "float32"


def test_a_dataclass_goes_in_and_out():
    @dataclasses.dataclass(frozen=True)
    class State:
        w: object
        name: str

    compiled, state = lw.jit(lambda s: State(s.w * 2, s.name)), State(X, "a")
    for _ in range(3):
        state = compiled(state)
    close(state.w, X * 8)
    assert len(compiled.graphs) == 1


def test_what_escapes_has_its_value_and_its_type():
    history = []

    @lw.jit
    def f(x):
        history.append((y := np.tanh(x) * 2, y.sum(), f"{y[0]:.2f}"))

    for x in (X, -X, X):
        f(x)
        array, total, text = history[-1]
        close(array, wanted := numpy.tanh(x) * 2)
        assert (json.dumps(total)[:5], text) == (str(wanted.sum())[:5], f"{wanted[0]:.2f}")


def test_arguments_may_overlap():
    def f(a, b):
        a += 1
        return b * 1

    compiled, x = lw.jit(f), np.zeros(4)
    for _ in range(2):
        close(compiled(x[:2], x[2:]), [0, 0])
    close(compiled(x[:2], x[1:3]), [3, 0])
    assert "shares memory" in compiled.explain()


def test_a_function_of_plain_arrays_gives_plain_arrays_in_their_layout():
    f, x = lw.jit(lambda x: numpy.tanh(x) * 2), numpy.ones((2, 3), order="F")
    assert all(type(y := f(x)) is numpy.ndarray and y.flags.f_contiguous for _ in range(3))
    assert "is replayed" in f.explain()


def test_a_row_at_an_index_from_data_is_a_view():
    f, rows = lw.jit(lambda rows, scores: rows[np.argmax(scores * 2)]), np.zeros((6, 2))
    for scores in (X, -X, X):
        f(rows, scores)[:] += 1
    assert rows[:, 0].tolist() == [1, 0, 0, 0, 0, 2]


def test_pythons_numbers_keep_their_meaning():
    rate = lw.jit(lambda x, t: x * 0.1 ** ((t > 30) + (t > 60)))
    below, levels = lw.jit(lambda x, n: np.less(x, n)), np.array([0, 100, 255], "uint8")
    for t, wanted in zip([1.0, 2.0, 45.0, 75.0, 75.0], [1, 1, 0.1, 0.01, 0.01], strict=True):
        close(rate(X, t), X * wanted)
    assert [below(levels, n).sum() for n in (64, 128, 192, 256, 256, 256)] == [1, 2, 2, 3, 3, 3]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "uint32", "uint64"])
def test_a_float_out_of_range_is_cast_as_by_numpy(dtype):
    x = numpy.array([-3.5, 1.5, 200.0, 300.0])
    assert replayed(lambda x: x.astype(dtype), x).tolist() == x.astype("i8").astype(dtype).tolist()


def test_it_nests_with_derivatives_and_serves_threads():
    f = lw.jit(lambda x: np.sum(np.sin(x)))
    close(lw.grad(f)(X), numpy.cos(X))
    outer = lw.jit(lw.grad(lambda x: f(x) * 2))
    with ThreadPoolExecutor(4) as pool:
        for n, result in enumerate(pool.map(lambda n: outer(X + n), range(50))):
            close(result, 2 * numpy.cos(X + n))


def test_a_result_is_freed_as_soon_as_it_is_dropped():
    f = lw.jit(lambda x: [x * 2])
    f(X)
    gc.disable()
    try:
        memory = weakref.ref(numpy.asarray(f(X)[0]).base)
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:Setting the shape")  # as NumPy says from 2.5 on
def test_a_shape_that_is_assigned_to_an_argument_stays():
    @lw.jit
    def f(x):
        row = x[:2]
        x.shape = 2, 3
        x[1] += 1
        return row, x.sum(0)

    for x in (numpy.zeros(6), np.zeros(6), numpy.zeros(6)):
        row, sums = f(x)
        assert (x.tolist(), row.shape, sums.tolist()) == ([[0] * 3, [1] * 3], (2,), [1] * 3)


def test_an_attribute_does_not_name_the_global_of_its_name(monkeypatch):
    layer = types.SimpleNamespace(SCALE=3.0)
    f = lw.jit(lambda x: x * layer.SCALE)
    for n in range(3):
        monkeypatch.setitem(globals(), "SCALE", numpy.ones(n))
        close(f(X), X * 3)
    assert len(f.graphs) == 1


def test_inner_functions_and_classes_name_globals_too(monkeypatch):
    @lw.jit
    def f(x):
        class Inner:
            scale = SCALE

        return sum(x * Inner.scale * WEIGHTS for _ in range(2))

    for n in range(2):
        monkeypatch.setitem(globals(), "SCALE", n + 1.0)
        monkeypatch.setitem(globals(), "WEIGHTS", X + n)
        close(f(X), 2 * X * (n + 1) * (X + n))


def test_every_call_prints_and_counts(capsys):
    calls = 0

    @lw.jit
    def f(x, n):
        nonlocal calls
        calls += 1
        print("step", n, np.abs(x)[0])
        return x * n

    for n in (1, 1, 1, 2):
        close(f(X, n), X * n)
    assert (calls, capsys.readouterr().out) == (4, "step 1 1.0\n" * 3 + "step 2 1.0\n")


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_agree_with_numpy(seed):
    tiers = {check(n, is_native=n % 25 == 0) for n in range(seed * 50, seed * 50 + 50)}
    assert tiers >= {"replayed", "deferred"}
