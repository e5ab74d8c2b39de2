"""A call with several kernels replays as a CUDA graph, and still does just what it is asked to."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import byref, c_uint64, c_void_p
from functools import cache

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright import libcuda, te
from loopwright.codegen.cuda.launching import FEWEST_NODES, MOST_NODES
from loopwright.codegen.cuda.records import MAX_REPLAYS
from loopwright.runtime import streams
from tests.cuda.arrays import LikeCupy, new_stream
from tests.cuda.support import BX
from tests.support import integers

LAYERS = FEWEST_NODES + 2
W, TABLE = integers(4, 4) % 3 - 1, integers(6, 4, seed=1)


def layers(x):
    for _ in range(LAYERS):
        x = x @ W
    return x


@cache
def _executable(looks_up):
    x = G.input("x", ("rows",), "int64") if looks_up else G.input("x", ("rows", 4))
    rows = (
        G.kernel(lambda x: te.compute(x.shape, lambda i, j: x[i, j]), G.take(TABLE, x, 0))
        if looks_up
        else x
    )
    return G.Graph([x], layers(rows)).compile("cuda")


def model(looks_up=False):
    """A function `(x, y)` that has yet to run. If it looks rows up, `x` has their indices."""
    return pickle.loads(pickle.dumps(_executable(looks_up)._only.module))


def queued(function, x, stream=0):
    function(LikeCupy(x, stream), y := LikeCupy(np.zeros((len(x), 4), "f4"), stream))
    return y


@contextmanager
def growth(count, *names):
    """Yields a list that ends up with how much each count grew."""
    before, grown = list(map(count, names)), []
    yield grown
    grown += (count(name) - n for name, n in zip(names, before, strict=True))


def test_from_the_second_call_on_a_model_is_one_launch(count):
    function, x, y = model(), LikeCupy(integers(3, 4)), LikeCupy(integers(3, 4))
    with growth(count, "launches", "graph launches") as first:
        function(x, y)
    function(x, y)
    x.overwrite(values := integers(3, 4, seed=2))
    with growth(count, "launches", "graph launches", "node updates", "waits") as later:
        function(x, y)
    assert (first, later) == ([LAYERS, 0], [LAYERS, 1, 0, 0])
    np.testing.assert_array_equal(y.read(), layers(values))


def test_new_addresses_update_only_the_kernels_that_use_them(count):
    function = model()
    for _ in range(2):
        queued(function, integers(3, 4))
    with growth(count, "graph launches", "node updates") as grown:
        queued(function, integers(3, 4))
    assert grown == [1, 2]


def test_calls_that_are_still_queued_keep_their_own_addresses_and_sizes():
    function = model()
    inputs = [integers(rows, 4, seed=n) for n, rows in enumerate([3, 3, 3, 5, 70, 1, 3])]
    given = [LikeCupy(x) for x in inputs]
    results = [LikeCupy(np.zeros_like(x.values)) for x in given]
    for x, y in zip(given, results, strict=True):
        function(x, y)
    for x, y in zip(given, results, strict=True):
        np.testing.assert_array_equal(y.read(), layers(x.values))


def test_threads_may_share_a_stream_or_have_their_own():
    function, shared = model(), new_stream()

    def work(n):
        stream = shared if n % 2 else new_stream()
        inputs = [integers(2 + turn % 2, 4, seed=10 * n + turn) for turn in range(3)]
        return [(queued(function, x, stream), x) for x in inputs]

    with ThreadPoolExecutor(4) as pool:
        for y, x in (pair for pairs in pool.map(work, range(4)) for pair in pairs):
            np.testing.assert_array_equal(y.read(), layers(x))


def test_only_a_few_graphs_are_kept_and_they_go_with_the_model(count, driver):
    x, y = (LikeCupy(integers(3, 4)) for _ in range(2))
    with growth(count, "graphs", "allocations") as left:
        function = model()
        driver.stand_in_idle(True)
        try:
            with growth(count, "graphs") as kept:
                for stream in [new_stream() for _ in range(3 * MAX_REPLAYS)]:
                    for _ in range(2):
                        function(x, y, stream=stream)
        finally:
            driver.stand_in_idle(False)
        del function
    assert (kept, left) == ([2 * MAX_REPLAYS], [0, 0])  # each is a graph and its executable


@pytest.mark.parametrize("offsets", [(4, 0), (0, 4)])
def test_the_copy_of_an_unaligned_argument_keeps_its_place_among_the_kernels(offsets):
    stages = [te.placeholder((6, 4))]
    for _ in range(LAYERS):
        stages.append(te.compute((6, 4), lambda i, j: stages[-1][i, j] + 1))
    s = te.create_schedule(stages[-1].op)
    for stage in (s[x] for x in stages[1:]):
        stage.bind(stage.op.axis[0], BX)
        stage.vectorize(stage.op.axis[1])
    function = lw.build(s, [stages[0], stages[-1]], "cuda")
    for seed in range(3):
        x, y = (LikeCupy(integers(6, 4, seed=seed), offset=n) for n in offsets)
        function(x, y)
        np.testing.assert_array_equal(y.read(), x.values + LAYERS)


def test_an_index_out_of_range_fails_a_replayed_call_and_only_that_one():
    function, good = model(looks_up=True), np.int64([5, 0, 2])
    for _ in range(2):
        queued(function, good)
    with pytest.raises(lw.LoopwrightError, match="out of range"):
        queued(function, np.int64([5, 6, 2]))
    np.testing.assert_array_equal(queued(function, good).read(), layers(TABLE[good]))


def test_a_call_waits_for_its_checks_and_not_for_the_kernels_after_them(count):
    function, stream, at = model(looks_up=True), new_stream(), np.int64([5, 0, 2])
    queued(function, at, stream)
    with growth(count, "waits", "graph launches") as grown:
        y = queued(function, at, stream)
    assert grown == [1, 1]
    y.stream = 0
    assert not y.read().any()
    y.stream = stream
    np.testing.assert_array_equal(y.read(), layers(TABLE[at]))


@pytest.mark.parametrize(
    "name",
    [
        "cuGraphCreate",
        "cuGraphAddKernelNode_v2",
        "cuGraphInstantiateWithFlags",
        "cuGraphLaunch",
        "cuGraphExecKernelNodeSetParams_v2",
    ],
)
def test_a_failure_in_a_graph_is_reported_and_leaves_no_stale_graph(name, count, monkeypatch):
    function, x = model(), integers(3, 4)
    with growth(count, "graphs") as left:
        for _ in range(1 + ("SetParams" in name)):
            queued(function, x)
        monkeypatch.setenv("STAND_IN_FAIL", name)
        with pytest.raises(lw.LoopwrightError, match="CUDA_ERROR_UNKNOWN"):
            queued(function, x)
        monkeypatch.delenv("STAND_IN_FAIL")
    assert left == [0]
    for _ in range(2):
        np.testing.assert_array_equal(queued(function, x).read(), layers(x))


@pytest.mark.real_gpu
def test_a_scan_with_more_launches_than_a_graph_holds():
    steps = 2 * MOST_NODES + 100
    X, State = te.placeholder((steps, 8), "int32"), te.placeholder((steps, 8), "int32")
    First = te.compute((1, 8), lambda _, i: X[0, i])
    Next = te.compute((steps, 8), lambda t, i: State[t - 1, (i + 1) % 8] + X[t, i])
    function = lw.compile([X, te.scan(First, Next, State, [X])], "cuda")
    for seed in range(3):
        wanted = (x := integers(steps, 8, dtype="int32", seed=seed)).copy()
        for t in range(1, steps):
            wanted[t] += np.roll(wanted[t - 1], -1)
        np.testing.assert_array_equal(function(x), wanted)


@contextmanager
def capture(stream):
    """Captures a stream, and yields a list that ends up with a function to launch the graph."""
    handle, graph, made = c_void_p(stream), c_void_p(), []

    def launch():
        with streams.on_device(0):
            libcuda.call("cuGraphLaunch", c_void_p(executable), handle)

    with streams.on_device(0):
        libcuda.call("cuStreamBeginCapture_v2", handle, 0)
        try:
            yield made
        finally:
            libcuda.call("cuStreamEndCapture", handle, byref(graph))
        executable = libcuda.fetch(c_void_p, "cuGraphInstantiateWithFlags", graph, c_uint64(0))
    made.append(launch)


@pytest.mark.parametrize("looks_up", [False, True])
def test_a_call_can_be_captured_in_the_callers_graph(looks_up):
    function, stream = model(looks_up), new_stream()
    old, new = np.int64([[0, 1, 2], [5, 3, 3]])
    old, new, rows = (old, new, TABLE[new]) if looks_up else (TABLE[old], TABLE[new], TABLE[new])
    x, y = LikeCupy(old, stream), LikeCupy(np.zeros((3, 4), "f4"), stream)
    for _ in range(2):
        function(x, y)
    with capture(stream) as launches:
        function(x, y)
    queued(function, old, stream)  # which must not change what was captured
    x.overwrite(new)
    launches[0]()
    np.testing.assert_array_equal(y.read(), layers(rows))


def test_an_index_out_of_range_in_the_callers_graph_is_a_fault(count):
    function, stream = model(looks_up=True), new_stream()
    x, y = LikeCupy(np.int64([0, 1, 2]), stream), LikeCupy(np.zeros((3, 4), "f4"), stream)
    function(x, y)
    with capture(stream) as launches:
        function(x, y)
    x.overwrite(np.int64([0, 6, 2]))
    launches[0]()
    with pytest.raises(lw.LoopwrightError, match="LAUNCH_FAILED"):
        y.read()


def test_weights_cannot_be_loaded_during_a_capture_and_the_capture_survives():
    function, stream = model(), new_stream()
    x, y = (LikeCupy(integers(3, 4), stream) for _ in range(2))
    with capture(stream), pytest.raises(lw.LoopwrightError, match="once before you capture"):
        function(x, y)
    function(x, y)
    np.testing.assert_array_equal(y.read(), layers(x.values))
