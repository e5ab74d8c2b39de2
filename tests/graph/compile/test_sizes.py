"""The rules and schedules that only graphs with symbolic sizes meet."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright.autotune.database.records import Log
from tests.graph.support import assert_close, normal


def products(graph):
    return [x for x in graph.optimized().nodes if x.primitive.name == "product"]


def test_a_product_merges_its_rows_and_is_right_for_every_number_left_in_a_tile():
    x, w = G.input("x", ("batch", "length", 24)), normal(24, 40)
    graph = G.Graph([x], G.relu(x @ w))
    assert [y.ndim for y in products(graph)] == [2]
    executable = graph.compile()
    for shape in [(0, 3), *((1, n) for n in range(1, 14)), (3, 67)]:
        assert_close(*executable.run([a := normal(*shape, 24)]), np.maximum(a @ w, 0))


def test_a_convolution_of_one_tap_is_a_product_of_all_pixels():
    x, w = G.input("x", ("n", 4, "h", "w")), normal(6, 4, 1, 1)
    graph = G.Graph([x], G.conv(x, w))
    assert [len(y.operands[1].shape) for y in products(graph)] == [2]
    got = graph.optimized().evaluate([a := normal(2, 4, 3, 5)])
    assert_close(*got, np.einsum("nchw,oc->nohw", a, w[..., 0, 0]))


def test_heads_of_keys_that_repeat_are_read_from_one_copy():
    q, k = G.input("q", (6, "s", 8)), G.input("k", (2, "t", 8))
    graph = G.Graph([q, k], q @ G.transpose(G.repeat(k, 3, 0), (0, 2, 1)))
    assert "broadcast" not in str(graph.optimized())
    a, b = normal(6, 5, 8), normal(2, 7, 8)
    assert_close(*graph.optimized().evaluate([a, b]), a @ np.repeat(b, 3, 0).transpose(0, 2, 1))


def test_tuning_takes_the_sizes_that_matter_and_others_still_run(tmp_path):
    x, w = G.input("x", ("length", 32)), normal(32, 32)
    graph, log = G.Graph([x], x @ w), tmp_path / "log.jsonl"
    with pytest.raises(lw.LoopwrightError, match="length"):
        graph.tune(sizes={"width": [4]})
    graph.tune(seconds=None, trials=4, log=log, sizes={"length": [48]}, progress=False)
    assert all("48" in str(record.task.sizes) for record in Log(log).read())
    executable = graph.compile(log=log)
    assert all(row.is_tuned for row in executable.profile([normal(48, 32)]).rows)
    assert_close(*executable.run([a := normal(5, 32)]), a @ w)
