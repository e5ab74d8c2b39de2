import ctypes

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright import ops, te
from loopwright.runtime.signature import Status
from tests.graph.support import (
    assert_close,
    compiled_matches,
    encoder_layer,
    graph_of,
    normal,
    residual_network,
)


def test_a_convolutional_network_runs():
    compiled_matches(residual_network(), normal(1, 3, 8, 8), target="cuda")


def test_an_encoder_layer_runs_and_is_profiled():
    executable = compiled_matches(encoder_layer(), normal(1, 6, 16), target="cuda")
    assert sum(row.calls for row in executable.profile(runs=1).rows) == len(executable.kernels)


def test_arrays_stay_on_the_gpu_and_an_export_holds_the_weights(tmp_path):
    w, x = normal(8, 8), normal(4, 8)
    executable = graph_of(lambda x: G.relu(G.relu(x @ w) @ w), x).compile("cuda")
    wanted = np.maximum(np.maximum(x @ w, 0) @ w, 0)
    (result,) = executable.run([lw.nd.array(x, lw.cuda())])
    assert result.device == lw.cuda()
    assert_close(result.numpy(), wanted)
    executable.export_library(tmp_path / "libmodel.so")
    assert_close(lw.runtime.load_module(tmp_path / "libmodel.so")(x), wanted)


def test_what_a_gpu_cannot_run_falls_back_to_the_cpu(tmp_path):
    w = normal(8, 8)

    def roots(X):
        return ops.elementwise(lambda x: te.call_extern("float32", "cbrtf", x), X)

    executable = compiled_matches(lambda x: G.kernel(roots, x @ w) @ w, normal(4, 8), target="cuda")
    with pytest.raises(lw.LoopwrightError, match="falls back to the CPU"):
        executable.export_library(tmp_path / "libmodel.so")


def test_an_index_out_of_range_fails_the_run():
    table, places = normal(5, 4), np.array([0, 5])
    executable = graph_of(lambda i: G.take(table, i, 0), places).compile("cuda")
    with pytest.raises(lw.LoopwrightError, match="out of range"):
        executable.run([places])


def test_one_executable_and_its_export_take_any_sizes(tmp_path):
    x, w = G.input("x", ("rows", 8)), normal(8, 8)
    graph = G.Graph([x], G.concatenate([G.relu(x @ w), x[-1:]]))
    (executable := graph.compile("cuda")).export_library(tmp_path / "libmodel.so")
    loaded = lw.runtime.load_module(tmp_path / "libmodel.so")
    for given in (normal(5, 8), normal(1, 8), normal(0, 8)):
        (wanted,) = graph.evaluate([given])
        assert_close(executable.run([given])[0], wanted)
        assert_close(loaded(given), wanted)
    assert "const int64_t *sizes, void *stream);" in (tmp_path / "libmodel.h").read_text()
    shapes = ctypes.CDLL(str(tmp_path / "libmodel.so")).model_shapes
    assert shapes(ctypes.c_int64(5), shape := (ctypes.c_int64 * 2)()) == Status.OK
    assert list(shape) == [6, 8]
    assert shapes(ctypes.c_int64(-5), shape) == Status.BAD_SIZE


def test_a_loop_with_a_branch_runs_its_regions_on_the_gpu():
    def step(total, row):
        return (G.cond(row[0] > 0, lambda: total + row, lambda: -total),) * 2

    x = G.input("x", ("steps", 4))
    graph = G.Graph([x], G.scan(step, np.ones(4, np.float32), x))
    executable = graph.compile("cuda")
    for given in (normal(5, 4), normal(0, 4)):
        for got, wanted in zip(executable.run([given]), graph.evaluate([given]), strict=True):
            assert_close(got, wanted)
    given = normal(3, 4)
    results = executable.run([lw.nd.array(given, lw.cuda())])
    for got, wanted in zip(results, graph.evaluate([given]), strict=True):
        assert got.device == lw.cuda()
        assert_close(got.numpy(), wanted)


def test_a_model_with_state_takes_arrays_on_the_gpu():
    old, new = G.input("old", (4,)), G.input("new", (4,))
    graph = G.Graph([old, new], {"twice": 2 * (old + new), "total": old + new})
    running, x = graph.compile("cuda", state={"old": "total"}), normal(4)
    for steps in (1, 2):
        (result,) = running.run([lw.nd.array(x, lw.cuda())])
        assert result.device == lw.cuda()
        assert_close(result.numpy(), 2 * steps * x)


def test_a_run_at_a_new_size_takes_the_native_path_and_a_wrong_shape_is_named(monkeypatch):
    x = G.input("x", ("rows", 4))
    executable = G.Graph([x], G.concatenate([x, x]) + 1).compile("cuda")
    with pytest.raises(
        lw.LoopwrightError, match=r"input x must be float32\[rows, 4\], got float32\[2, 5\]"
    ):
        executable.run([lw.nd.array(normal(2, 5), lw.cuda())])
    executable.run([lw.nd.array(normal(2, 4), lw.cuda())])
    monkeypatch.setattr("loopwright.runtime.module.DeviceArguments", None)
    (result,) = executable.run([lw.nd.array(given := normal(3, 4), lw.cuda())])
    assert_close(result.numpy(), np.concatenate([given, given]) + 1)
