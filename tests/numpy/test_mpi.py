"""Each of CHECKS holds for any number of ranks. As a program, this file runs them all."""

import re

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np
from loopwright import graph as G
from loopwright.numpy import mpi
from tests.ranks import output_of_two_ranks


def normal(seed, *shape):
    return numpy.random.default_rng(seed).normal(size=shape)


def close(got, wanted):
    numpy.testing.assert_allclose(numpy.asarray(got), wanted, rtol=1e-5, atol=1e-7)


def assert_no_message_is_left():
    with pytest.raises(lw.LoopwrightError, match="wait for ever"):
        mpi.recv(0.0, mpi.rank())


def check_nests():
    r, n = mpi.rank(), mpi.size()
    nest = {"w": np.ones((2, 3)) * r, "more": (r + 0.5, numpy.arange(2) + r, np.zeros(0))}
    total, stacked = mpi.all_reduce(nest), mpi.gather(nest)
    close(total["w"], numpy.full((2, 3), sum(range(n))))
    close(total["more"][0], sum(range(n)) + n / 2)
    close(stacked["more"][1], numpy.arange(2) + numpy.arange(n)[:, None])
    assert (stacked["w"].shape, stacked["more"][2].shape) == ((n, 2, 3), (n, 0))
    close(mpi.broadcast(nest, n - 1)["w"], numpy.full((2, 3), n - 1))
    named = mpi.all_reduce({name: float(ord(name)) for name in "ab"[:: -1 if r else 1]}, "max")
    assert named == {"a": 97, "b": 98} and next(iter(named)) == "ab"[r > 0]
    mixed = mpi.all_reduce(dict([(0, 1.0), (1, 2.0), ("a", 3.0)][:: -1 if r else 1]), "max")
    assert mixed == {0: 1, 1: 2, "a": 3}
    mpi.send(nest, (r + 1) % n)
    close(mpi.recv(nest, (r - 1) % n)["more"][0], (r - 1) % n + 0.5)


def check_a_pipeline_has_derivatives_of_two_orders():
    """The first rank has no loss, and the last has no use for its weights."""
    last, w, v = mpi.size() - 1, normal(0, 3), normal(1, 3)

    def loss(w):
        if mpi.rank() == 0:
            mpi.send(w * w, last)
        return np.sum(np.sin(mpi.recv(numpy.zeros(3), 0))) if mpi.rank() == last else 0.0

    is_first = mpi.rank() == 0
    first = 2 * w * numpy.cos(w * w) * is_first
    second = (2 * numpy.cos(w * w) - 4 * w * w * numpy.sin(w * w)) * v * is_first
    compiled = lw.jit(lw.grad(loss))
    for gradient in (lw.grad(loss), compiled, compiled):
        close(gradient(w), first)
    close(lw.jvp(lw.grad(loss), (w,), (v,))[1], second)
    close(lw.grad(lambda w: np.sum(lw.grad(loss)(w) * v))(w), second)


def check_gradients_match_differences():
    ws, r = normal(2, mpi.size(), 2), mpi.rank()

    def loss(w):
        mixed = mpi.all_reduce(w, "max") * mpi.all_reduce(w, "min") + mpi.all_reduce(w * w, "mean")
        return np.sum(np.sin(mpi.gather(w * mixed) * (r + 1) + mpi.broadcast(w) * w))

    moves = 1e-6 * numpy.eye(ws.size).reshape(-1, *ws.shape)
    wanted = [mpi.all_reduce(loss((ws + d)[r]) - loss((ws - d)[r])) / 2e-6 for d in moves]
    close(lw.grad(loss)(ws[r]), numpy.reshape(wanted, ws.shape)[r])


def check_ranks_train_as_one_does_on_the_whole_batch():
    x, y, mine = normal(3, 8, 4), normal(4, 8, 2), slice(mpi.rank(), None, mpi.size())

    def loss(weights, x, y):
        return np.mean((np.tanh(x @ weights[0] + weights[1]) - y) ** 2)

    def trained(gradient, x, y, through=lambda f: f):
        @through
        def step(weights, x, y):
            return [w - 0.1 * g for w, g in zip(weights, gradient(weights, x, y), strict=True)]

        weights = [np.array(normal(5, 4, 2)), np.zeros(2)]
        for _ in range(4):
            weights = step(weights, x, y)
        return weights, step

    def averaged(*args):
        return mpi.all_reduce(lw.grad(loss)(*args), "mean")

    wanted, _ = trained(lw.grad(loss), x, y)
    eager, _ = trained(averaged, x[mine], y[mine])
    compiled, step = trained(averaged, x[mine], y[mine], lw.jit)
    for got, own in zip([*eager, *compiled], wanted * 2, strict=True):
        close(got, numpy.asarray(own))
    assert step.graphs and "is deferred" in step.explain()


def check_a_look_at_one_rank_keeps_the_order():
    @lw.jit
    def f(x):
        a, b, c = mpi.all_reduce(x), mpi.all_reduce(x, "max"), mpi.all_reduce(x, "min")
        if mpi.rank() == 0:
            str(b)
        return a + c

    for _ in range(2):
        close(f(np.ones(2) * (mpi.rank() + 1)), [sum(range(mpi.size() + 1)) + 1] * 2)


def check_a_wrapped_graph_communicates_backwards():
    x, n = G.input("x", (2,), "float64"), mpi.size()
    f = np.wrap(G.Graph([x], G.collectives.all_reduce(x * x)))
    close(f(np.ones(2)), [n, n])
    close(
        lw.grad(lambda w: (f(w), np.sum(w))[mpi.rank() != 0].sum())(np.ones(2)),
        [2 + mpi.rank()] * 2,
    )


CHECKS = [value for name, value in list(globals().items()) if name.startswith("check_")]


@pytest.mark.parametrize("check", CHECKS)
def test_one_rank(check):
    check()
    assert_no_message_is_left()


def test_two_ranks():
    assert output_of_two_ranks("-m", "tests.numpy.test_mpi").count("passed of 2") == 2


@pytest.mark.parametrize("looks", [False, True])
def test_each_call_sends_once(looks):
    state, log = {"calls": 0}, []

    @lw.jit
    def f(x):
        state["calls"] += 1
        log.append("called")
        mpi.send(x * state["calls"], 0)
        total = mpi.all_reduce(x)
        return str(total) and total if looks else total

    for call in range(1, 6):
        close(f(np.ones(2)), [1, 1])
        close(mpi.recv(numpy.zeros(2), 0), [call, call])
        assert_no_message_is_left()


@pytest.mark.parametrize("use", [lambda x: x if x.sum() > 0 else -x, np.unwrap])
def test_a_function_may_communicate_and_look_at_its_data(use):
    f = lw.jit(lambda x: mpi.send(x, 0) or use(x))
    f(np.ones(2))
    f(-np.ones(2))
    close([mpi.recv(numpy.zeros(2), 0) for _ in range(2)], [[1, 1], [-1, -1]])
    assert_no_message_is_left()


def test_a_message_is_sent_though_the_trace_then_fails():
    with pytest.raises(ZeroDivisionError):
        lw.jit(lambda x: mpi.send(x + 1, 0) or 1 / 0)(np.ones(2))
    close(mpi.recv(numpy.zeros(2), 0), [2, 2])
    assert_no_message_is_left()


def test_a_failed_call_in_a_trace_is_not_repeated():
    mpi.send(numpy.zeros(3), 0)
    mpi.send(numpy.ones(2), 0)
    with pytest.raises(lw.LoopwrightError, match="which sent"):
        lw.jit(lambda x: str(mpi.recv(x, 0)))(np.ones(2))
    close(mpi.recv(numpy.zeros(2), 0), [1, 1])


@pytest.mark.parametrize("leaf", ["text", None, numpy.ones(2, complex)])
def test_a_message_holds_only_real_arrays(leaf):
    with pytest.raises(lw.LoopwrightError, match="a message is made of"):
        mpi.all_reduce([np.ones(2), leaf])


def test_the_tutorials_learn_the_digits_alike(monkeypatch):
    from tutorials import digits  # here, as the ranks that run this file need no scikit-learn

    def trained(step, **settings):
        lines = []
        with monkeypatch.context() as patch:
            for name, value in settings.items():
                patch.setattr(digits, name, value)
            digits.train(step, digits.initial_weights(), lines.append)
        return "\n".join(lines)

    step = digits.step.__wrapped__
    outputs = (
        trained(step, EPOCHS=1),
        # With a rank's share of a batch and of the threads, it leaves their kernels in the cache.
        trained(lw.jit(step, threads=1), BATCH=digits.BATCH // 2),
        output_of_two_ranks("tutorials/digits_mpi.py"),
    )
    eager, alone, together = ([float(x) for x in re.findall(r"\d+\.\d+", text)] for text in outputs)
    assert min(alone[-1], together[-1]) > 95
    assert together[0] == pytest.approx(eager[0], abs=1e-2)


if __name__ == "__main__":
    for check in CHECKS:
        check()
    print(f"passed of {mpi.size()}")
