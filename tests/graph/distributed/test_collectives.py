"""Each of CHECKS holds for any number of ranks. As a program, this file runs them all."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright.graph import collectives as C
from tests.graph.support import graph_of
from tests.ranks import output_of_two_ranks


def ring(x):
    C.send(x, (C.rank() + 1) % C.size())
    return C.recv(x, (C.rank() - 1) % C.size())


def only_on_the_last(x):
    total = C.all_reduce(x * x)
    return total if C.rank() == C.size() - 1 else x


def last():
    return C.size() - 1


# What each rank does with its own row, and what rank r should get from all the rows.
CASES = {
    "sum": (C.all_reduce, lambda xs, r: xs.sum(0)),
    "mean": (lambda x: C.all_reduce(x, "mean"), lambda xs, r: xs.mean(0)),
    "max": (lambda x: C.all_reduce(x, "max"), lambda xs, r: xs.max(0)),
    "min": (lambda x: C.all_reduce(x, "min"), lambda xs, r: xs.min(0)),
    "broadcast": (lambda x: C.broadcast(x, last()), lambda xs, r: xs[-1]),
    "gather": (C.gather, lambda xs, r: xs),
    "gather to one": (lambda x: C.gather(x, last()), lambda xs, r: xs * (r == last())),
    "ring": (ring, lambda xs, r: xs[r - 1]),
    "unused": (only_on_the_last, lambda xs, r: (xs**2).sum(0) if r == last() else xs[r]),
}


def rows(seed):
    return np.random.default_rng(seed).normal(size=(C.size(), 3))


def differences(function, xs, step):
    """The gradient of a function of all rows."""
    moves = step * np.eye(xs.size).reshape(-1, *xs.shape)
    return np.reshape([function(xs + d) - function(xs - d) for d in moves], xs.shape) / (2 * step)


def check_values_and_derivatives():
    xs, vs, r = rows(0), rows(1), C.rank()
    for name, (function, reference) in CASES.items():

        def objective(xs, reference=reference):
            return sum(np.sin(reference(xs, n) * (n + 1)).sum() for n in range(C.size()))

        def close(got, wanted, name=name):
            np.testing.assert_allclose(got[0], wanted, rtol=1e-4, atol=1e-5, err_msg=name)

        close([function(xs[r])], reference(xs, r))
        plain = graph_of(function, xs[r])
        moved = (reference(xs + 1e-6 * vs, r) - reference(xs - 1e-6 * vs, r)) / 2e-6
        close(plain.jvp().evaluate([xs[r], vs[r]]), moved)
        first = graph_of(lambda x, f=function: G.sin(f(x) * (r + 1)), xs[r]).gradient()
        close(first.evaluate([xs[r]]), differences(objective, xs, 1e-6)[r])
        ahead, behind = (differences(objective, xs + d * vs, 1e-4) for d in (1e-4, -1e-4))
        for second in (first.vjp(), first.jvp()):
            close(second.evaluate([xs[r], vs[r]]), (ahead - behind)[r] / 2e-4)


def check_a_compiled_gradient_sends_what_it_does_not_use():
    xs, r = rows(2), C.rank()

    def function(x):
        if r == 0:
            C.send(x * x, last())
        return C.recv(x, 0) * 3 if r == last() else x * 0

    (got,) = graph_of(function, xs[r]).gradient().compile().run([xs[r]])
    np.testing.assert_allclose(got, 6 * xs[0] * (r == 0))


def check_dtypes():
    xs, r = np.arange(C.size() * 6).reshape(-1, 2, 3) % 5, C.rank()
    for dtype in ("int8", "uint64", "float16", ml_dtypes.bfloat16):
        total = C.all_reduce(xs[r].astype(dtype).T)
        assert total.dtype == dtype
        np.testing.assert_array_equal(total.astype(int), xs.sum(0).T)
        np.testing.assert_array_equal(C.gather(xs[r].astype(dtype).T).astype(int), xs.mT)
    np.testing.assert_array_equal(C.all_reduce(xs[r] > 2, "max"), (xs > 2).any(0))
    assert C.broadcast(np.float32(r)).shape == ()
    assert C.gather(np.zeros((0, 2))).shape == (C.size(), 0, 2)
    for op in ("max", "min"):
        own = np.where(np.arange(C.size()) == r, np.nan, 1.0)
        assert np.isnan(C.all_reduce(own, op)).all()


def check_unsigned_extremes():
    for dtype in ("uint8", "uint16", "uint32", "uint64"):
        xs = np.array([[1, np.iinfo(dtype).max], [np.iinfo(dtype).max, 1]], dtype)[: C.size()]
        np.testing.assert_array_equal(C.all_reduce(xs[C.rank()], "max"), xs.max(0))
        np.testing.assert_array_equal(C.all_reduce(xs[C.rank()], "min"), xs.min(0))


def check_arrays_too_large_for_one_call():
    xs = np.arange(C.size() * 7.0).reshape(-1, 7)
    with mock.patch("loopwright.graph.distributed.ranks._LARGEST", 5):
        for function, reference in CASES.values():
            np.testing.assert_array_equal(function(xs[C.rank()]), reference(xs, C.rank()))


def check_ties_share_a_derivative():
    graph = graph_of(lambda x: C.all_reduce(x, "max") * (C.rank() == 0), np.ones(2))
    np.testing.assert_allclose(graph.gradient().evaluate([np.ones(2)])[0], 1 / C.size())


def check_large_messages_do_not_block_a_ring():
    for dtype in ("int64", ml_dtypes.bfloat16):
        C.send(x := np.full(1 << 20, C.rank(), dtype), (C.rank() + 1) % C.size())
        x += 5
        assert (C.recv(x, (C.rank() - 1) % C.size()) == (C.rank() - 1) % C.size()).all()


CHECKS = [value for name, value in list(globals().items()) if name.startswith("check_")]


@pytest.mark.parametrize("check", CHECKS)
def test_one_rank(check):
    assert (C.rank(), C.size()) == (0, 1)
    check()


def test_two_ranks():
    assert (
        output_of_two_ranks("-m", "tests.graph.distributed.test_collectives").count("passed of 2")
        == 2
    )


def test_effects_are_not_folded_merged_dropped_or_reordered():
    x = G.input("x", (2,))
    C.send(x + 1, 0)
    C.send(x + 1, 0)
    C.send(x[:0], 0)
    C.send(G.where(True, G.constant(np.float32([7, 8])), x), 0)
    first, _, _, third = C.recv(x, 0), C.recv(x, 0), C.recv(x[:0], 0), C.recv(x, 0)
    graph, given = G.Graph([x], [third, first]), [np.float32([1, 2])]
    executable = graph.compile()
    assert sum("on the host" in title for title in executable.kernels) == 8
    for got in (graph.evaluate(given), executable.run(given), executable.run(given)):
        np.testing.assert_array_equal(got, [[7, 8], [2, 3]])
    assert not G.Graph([x], x * 2).effects


def test_a_graph_communicates_each_time_it_is_inlined():
    inner = graph_of(lambda x: C.send(x, 0) or x, np.zeros(2))
    outer = graph_of(lambda x: [*inner.evaluate([x]), *inner.evaluate([x])], np.zeros(2))
    assert len(outer.optimized().effects) == 2


def test_a_gradient_of_nodes_shares_the_forward_calls():
    x = G.input("x", (3,), "float64")
    y = ring(x * x)
    graph = G.Graph([x], [y, G.gradient(y, x)])
    assert [str(n.params["call"])[:4] for n in graph.effects] == ["send", "recv"] * 2
    np.testing.assert_allclose(graph.evaluate([np.arange(3.0)]), [[0, 1, 4], [0, 2, 4]])


def test_a_profile_sends_nothing():
    graph_of(lambda x: C.send(x, 0) or x + 1, np.zeros(2)).compile().profile(runs=1)
    with pytest.raises(lw.LoopwrightError, match="wait for ever"):
        C.recv(np.zeros(2), 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: C.all_reduce(1.0, "median"), "op must be one of"),
        (lambda: C.all_reduce(1, "mean"), "no mean of int64"),
        (lambda: C.send(1.0, 1), "a rank from 0 to 0"),
        (lambda: C.broadcast(1.0, "first"), "a rank from 0 to 0"),
        (lambda: C.send(np.zeros(2), 0) or C.recv(np.zeros(3), 0), r"expected float64\[3\]"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        call()


if __name__ == "__main__":
    for check in CHECKS:
        check()
    with pytest.raises(lw.LoopwrightError, match=r"rank 1: all_reduce\(float64\[3\], sum\)"):
        C.all_reduce(np.zeros(2 + C.rank()))
    with pytest.raises(lw.LoopwrightError, match="which sent"):
        ring(np.zeros(2, ["float32", "int32"][C.rank()]))
    from mpi4py import MPI

    if C.rank():
        assert C.recv(np.ones(1 << 20), 0).all()
    else:
        C.send(np.ones(1 << 20), 1)  # still on its way when MPI is told to end
    MPI.Finalize()
    with pytest.raises(lw.LoopwrightError, match="only between"):
        C.all_reduce(1.0)
    print(f"passed of {C.size()}")
