"""Under `lw.jit`, a function gives what it gives eagerly, whatever it reads, writes or decides."""

import dataclasses
import gc
import math
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np

close = numpy.testing.assert_allclose
X = numpy.linspace(-1, 2, 6)
SCALE, WEIGHTS = 2.0, numpy.ones(6)


def test_it_traces_once_for_each_shape_and_dtype():
    traces, counts = [], {"calls": 0}

    @lw.jit
    def f(x):
        traces.append(x.shape)
        counts["calls"] += 1
        return {"y": np.tanh(x) * 2, "more": (x.sum(), "text", None)}

    for x in (X, X + 1, np.array(X), X[:3], X.astype("f4"), X[::-1]):
        result = f(x)
        close(result["y"], numpy.tanh(x) * 2, 1e-6)
        assert result["y"].dtype == x.dtype and result["more"][1:] == ("text", None)
        assert isinstance(result["more"][0], numpy.generic)
    assert traces == [(6,), (3,), (6,)] and counts == {"calls": 3}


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
    for rate in (0.1, 0.05, 0.02, 0.01):
        close(compiled(ours, x, rate), step(theirs, x, rate), 1e-5)
    close(weights, theirs["w"], 1e-5)
    close(ours["b"], theirs["b"], 1e-5)
    assert ours["w"] is weights and ours["b"].dtype == "float32" and len(compiled.graphs) == 1


def test_a_branch_on_data_has_a_trace_for_each_path():
    def f(x):
        while np.max(x) > 1:
            x = x / 2
        return x if x[0] > 0 else -x

    compiled = lw.jit(f)
    for x in [X, -X, X / 4, X, -X, X / 4]:
        close(compiled(x), f(x))
    assert len(compiled.graphs) == 3


def test_past_eight_paths_it_runs_eagerly_and_says_so():
    compiled = lw.jit(lambda x: x * int(x[0]))
    for n in range(8):
        close(compiled(X * 0 + n), n * n)
    with pytest.warns(lw.EagerWarning, match="more than 8 paths"):
        close(compiled(X * 0 + 9), 81)
    close(compiled(X * 0 + 10), 100)


def test_a_wrong_path_that_fails_is_no_error_and_a_right_one_is():
    compiled = lw.jit(lambda x, i: x[i] if i < 6 else x[0])
    assert [compiled(X, numpy.int64(i)) for i in (2, 9, 3)] == [X[2], X[0], X[3]]
    with pytest.raises((lw.LoopwrightError, IndexError), match="out of"):
        compiled(X, numpy.int64(-9))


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
    assert len(compiled.graphs) <= 4 and type(WEIGHTS) is numpy.ndarray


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
    assert (ours.t, type(ours.t)) == (12, int) and len(step.graphs) <= 3


def test_random_state_is_an_input_and_a_wrong_path_uses_none_up():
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


def test_an_array_that_escapes_has_its_value_and_the_function_runs_eagerly():
    history = []

    @lw.jit
    def f(x):
        history.append(x * 2)
        return x + 1

    with pytest.warns(lw.EagerWarning):
        close(f(X), X + 1)
    close(f(-X), 1 - X)
    close(history, [X * 2, X * -2])


def test_arguments_that_overlap_and_are_written_run_eagerly():
    def f(a, b):
        a += 1
        return b * 1

    compiled, x = lw.jit(f), np.zeros(4)
    close(compiled(x[:2], x[2:]), [0, 0])
    with pytest.warns(lw.EagerWarning, match="shares memory"):
        close(compiled(x[:2], x[1:3]), [2, 0])


def test_a_fallback_whose_shape_varies_runs_eagerly():
    compiled = lw.jit(lambda x: np.sum(np.union1d(x, x) * 2))
    with pytest.warns(lw.EagerWarning, match="union1d"):
        compiled(X)
    for x in (X, X * 0 + 1, X, -X):
        close(compiled(x), numpy.unique(x).sum() * 2)


def test_an_error_leaves_everything_as_it_was():
    params = {"w": X}

    @lw.jit
    def f():
        raise KeyError(params["w"].shape)

    with pytest.raises(KeyError):
        f()
    assert params["w"] is X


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
    assert len(f.graphs) == 1


def test_functions_may_share_the_places_that_count_their_traces():
    log, counts, total = [], {"f": 0, "g": 0}, 0

    def counting(name):
        def f(x):
            nonlocal total, log
            log += [name]
            counts[name] += 1
            total += 1
            assert isinstance(log, list)
            return x + 1

        return lw.jit(f)

    f, g = counting("f"), counting("g")
    for _ in range(2):
        f(X), g(X)
    before = list(log), dict(counts), total
    for _ in range(3):
        f(X), g(X)
    assert (log, counts, total) == before and total == len(log) == sum(counts.values())


@pytest.mark.parametrize("by_another", [False, True])
@pytest.mark.parametrize("what", ["a list", "an integer"])
def test_reading_what_compiled_calls_have_skipped_is_an_error(what, by_another):
    log, state = [], {"steps": 0}

    def read(x):
        return x * (len(log) if what == "a list" else state["steps"])

    @lw.jit
    def step(x):
        log.append("step")
        state["steps"] += 1
        return read(x) if x[0] > 0 else x + 1

    step(X), step(X)
    with pytest.raises(lw.LoopwrightError, match=f"reads {what} that step"):
        lw.jit(read)(X) if by_another else step(-X)
    assert (log, state) == (["step"], {"steps": 1})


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


def test_an_integer_that_is_printed_picks_no_trace(capsys):
    @lw.jit
    def f(x, n):
        print("step", n, f"or {n + 1:02}", [n], sep=" ")
        return x * n

    for n in range(12):
        close(f(X, n), X * n)
    assert capsys.readouterr().out.splitlines()[-1] == "step 2 or 03 [2]"
