"""Which tier a function gets, what `explain` says of it, and what is compiled."""

import io
import random
import time

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np
from benchmarks import loops, training
from loopwright.graph.ir.node import Kind
from loopwright.transforms.jit import budget
from tests.transforms.random_programs import interpreted

X, LARGE, LOG = np.ones(3), np.linspace(0, 1, 1 << 15), []


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that would have been compiled. NumPy runs them, so no time tells against them."""
    graphs = []
    monkeypatch.setattr(budget.Budget, "compile", lambda *x: graphs.append(x[1]) or interpreted(*x))
    monkeypatch.setattr("loopwright.transforms.jit.deferred.segments.MAX_SLOW_RUNS", 1e9)
    monkeypatch.setattr("loopwright.transforms.jit.replayed.replay.MAX_SLOW_RUNS", 1e9)
    return graphs


def prints(x):
    y = x * 2
    print("step")  # here
    return y


def calls_one_that_prints(x):
    return prints(x) + 1


def logs(x):
    y = x * 2
    LOG.append(y)  # here
    return y


def draws(x):
    return x * random.random()  # here


def reads_the_clock(x):
    y = x + 1
    return y * time.time()  # here


def branches(x):
    y = x.sum()
    return x if y > 0 else -x  # here


def falls_back(x):
    y = x + 1
    return np.unique(y)  # here


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (prints, "uses print"),
        (calls_one_that_prints, "uses print"),
        (logs, "adds to LOG"),
        (draws, "uses random.random"),
        (reads_the_clock, "uses time.time"),
        (branches, "needs the value"),
        (falls_back, "uses np.unique"),
    ],
)
def test_explain_names_the_line(f, cause):
    (jitted := lw.jit(f))(X)
    text = jitted.explain()
    assert "is deferred" in text and cause in text and __file__ in text and text.endswith("# here")


def test_explain_names_what_keeps_changing():
    f = lw.jit(lambda x, name: x * len(name))
    for n in range(12):
        f(X, "a" * n)
    assert "reads name, which keeps changing" in f.explain()


def test_what_is_not_run_does_not_count_and_a_first_call_may_differ(compiled, monkeypatch):
    monkeypatch.setattr("loopwright.transforms.jit.tiers._DRY_SHARE", 1e9)
    state = {"is_verbose": True}

    @lw.jit
    def f(x):
        if state["is_verbose"]:
            print("starting")
            state["is_verbose"] = False
        return x + 1

    assert all(f(X)[0] == 2 for _ in range(12)) and "is replayed" in f.explain()


@pytest.mark.parametrize("name", [x for x in training.STEPS if "1024" not in x and "512" not in x])
@pytest.mark.parametrize("logger", [None, "step", "loss"])
def test_the_derivative_in_a_training_step_is_one_graph_wherever_it_logs(name, logger, compiled):
    loss, params, data = training.STEPS[name]()
    arrays, log = [list(map(np.array, params)), *map(np.array, data)], []
    wanted = training.step_by(loss, lw.grad, np)(*arrays)
    loss = training.with_a_log(loss, log) if logger == "loss" else loss
    step = training.step_by(loss, lw.grad, np)
    step = lw.jit(training.with_a_log(step, log) if logger == "step" else step)
    for _ in range(4):
        for got, expected in zip(step(*arrays), wanted, strict=True):
            numpy.testing.assert_allclose(got, expected, 1e-5, 1e-7)
    assert ("is deferred" in step.explain()) == bool(logger) and len(log) == 4 * bool(logger)
    assert ("is replayed" in step.explain()) == (logger != "loss")
    assert sum(any(x.kind is Kind.CONTRACTION for x in graph.nodes) for graph in compiled) == 1


def test_large_gradients_fuse_with_their_update(compiled):
    def step(w):
        LOG.append(1)
        return w - 0.1 * lw.grad(lambda w: np.sum(np.cos(w)))(w)

    f, w = lw.jit(step), np.linspace(0, 1, 1 << 18)
    for _ in range(3):
        numpy.testing.assert_allclose(f(w), w + 0.1 * numpy.sin(w))
    assert len(compiled) == 1


@pytest.mark.parametrize("looks", [False, True])
def test_a_backward_pass_that_is_used_again_follows_the_numbers(looks, compiled):
    def loss(params, rows, power):
        LOG.append(1)
        y = np.exp(params["scale"]) * params["table"][rows] ** power
        return np.sum(np.tanh(y) * (-1.0 if looks and y.max() > 2 else y))

    f, rng = lw.jit(lw.grad(loss)), numpy.random.default_rng(0)
    for power in (2.0, 2.0, 2.0, 3.0, 0.0, 1.0, 2.5, 2.0):
        params = {"table": np.array(rng.random((9, 4))), "scale": rng.random(), "idle": X}
        got, wanted = (g(params, [0, 3, 3, int(power)], power) for g in (f, lw.grad(loss)))
        for key in params:
            numpy.testing.assert_allclose(got[key], wanted[key], 1e-12, 1e-15)


@pytest.mark.parametrize("is_pure", [False, True])
def test_a_loop_of_derivatives_compiles_one_turn(is_pure, compiled):
    def loss(w):
        is_pure or LOG.append(1)
        return np.sum(np.tanh(np.sin(w) * w) ** 2)

    def descend(w):
        for _ in range(60):
            w = w - 0.1 * lw.grad(loss)(w)
        return w

    f = lw.jit(descend)
    for _ in range(3):
        numpy.testing.assert_allclose(f(X), descend(X))
    assert 0 < sum(len(x.nodes) for x in compiled) < 50


def test_a_long_cycle_of_numbers_is_not_compiled_for_each(compiled):
    f = lw.jit(lambda x, n: x * n)
    assert all(f(X, n % 50)[0] == n % 50 for n in range(300)) and not compiled


def test_nothing_is_compiled_for_one_call(compiled):
    for f in map(lw.jit, (prints, lambda x: np.tanh(x) * 2)):
        f(LARGE)
        assert len(f.graphs) == 1
    assert not compiled


def test_numbers_that_change_compile_nothing_new(compiled):
    f = lw.jit(lambda x, t: LOG.append(1) or np.tanh(x * t) + 0.5)
    for t in range(20):
        numpy.testing.assert_allclose(f(LARGE, t / 7), numpy.tanh(LARGE * (t / 7)) + 0.5)
    assert len(compiled) == 1 and len(compiled[0].inputs) == 2


def test_a_number_that_changes_late_is_still_seen(compiled):
    f = lw.jit(lambda x, t: LOG.append(1) or np.abs(x * t))
    assert [f(LARGE, t)[-1] for t in (1.0, 1.0, 1.0, 2.0, 3.0, 1.0)] == [1, 1, 1, 2, 3, 1]
    assert [len(x.inputs) for x in compiled] == [1, 2]


@pytest.mark.parametrize("looks", [False, True])
def test_the_body_of_a_loop_compiles_once(compiled, looks):
    def relax(u, steps):
        LOG.append(1)
        for _ in range(steps):
            u = u + 0.1 * (np.cos(u) - u)
            if looks and u[0] > 9:
                break
        return u

    numpy.testing.assert_allclose(lw.jit(relax)(LARGE, 400), relax(LARGE, 400))
    assert len(compiled) == 1


@pytest.mark.parametrize("module", [np, numpy])
@pytest.mark.parametrize("name", loops.PROGRAMS)
def test_loops_give_numpys_answer_and_compile_little(name, module, compiled):
    program, make, _ = loops.PROGRAMS[name]
    f, wanted = lw.jit(program), program(numpy, *make(24))
    for _ in range(3):
        numpy.testing.assert_allclose(f(np, *map(module.array, make(24))), wanted, 1e-9, 1e-12)
    assert sum(len(x.nodes) for x in compiled) < 3000


def test_past_its_allowance_a_function_compiles_only_what_it_has_earned(compiled, monkeypatch):
    monkeypatch.setattr(budget, "INITIAL_SECONDS", -1e6)
    f = lw.jit(lambda x: np.tanh(x) * 2)
    for _ in range(3):
        numpy.testing.assert_allclose(f(LARGE), numpy.tanh(LARGE) * 2)
    assert not compiled and "worth compiling" in f.explain()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_compilation_shows_its_progress_on_a_terminal(is_terminal, monkeypatch):
    monkeypatch.setattr(budget, "_PROGRESS_SECONDS", 0)
    monkeypatch.setattr("sys.stderr", stream := io.StringIO())
    stream.isatty = lambda: is_terminal
    (f := lw.jit(lambda x: x + 1))(X), f(X)
    assert ("Compiling" in stream.getvalue()) == is_terminal
