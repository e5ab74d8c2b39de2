from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from loopwright import graph as G
from loopwright.errors import InternalError
from loopwright.graph.compile.fusion import fuse
from tests.graph.support import (
    assert_close,
    encoder_layer,
    graph_of,
    normal,
    primitives,
    residual_network,
)


def optimized(function, *arrays):
    graph = graph_of(function, *arrays)
    result = graph.optimized()
    for got, wanted in zip(result.evaluate(arrays), graph.evaluate(arrays), strict=True):
        assert_close(got, wanted)
    return result


def test_constants_fold_equal_nodes_merge_and_dead_ones_go():
    w = normal(3, 3)

    def function(x):
        G.exp(x)
        return x @ G.tanh(G.constant(w)) + x @ np.tanh(w)

    assert primitives(optimized(function, normal(2, 3))) == ["product", "add"]


def test_constants_that_differ_in_one_element_stay_apart():
    a = np.zeros(5000, "float32")
    (b := a.copy())[1] = 1
    assert len(primitives(optimized(lambda x: (x * a, x * b, x * b.copy()), normal(5000)))) == 2


def test_a_constant_is_not_changed_through_its_array():
    graph = graph_of(lambda x: x + 1, normal(2))
    node = G.constant(w := np.ones(2, "float32"))
    view = G.constant(np.broadcast_to(w, (2,)))
    w[:] = 5
    assert G.Graph([], view).evaluate([])[0].tolist() == [1, 1]
    assert_close(*G.Graph([], node).evaluate([]), *graph.evaluate([np.zeros(2, "float32")]))


def test_clean_up_removes_what_changes_no_bit():
    def function(x):
        y = G.transpose(G.transpose(-G.negative(x * 1 / 1 - 0)))
        return G.reshape(G.reshape(G.cast(G.cast(y, "float64"), "float32"), -1), x.shape)[:, :]

    assert primitives(optimized(function, normal(2, 3))) == []


def test_clean_up_keeps_nan_infinity_and_signed_zero():
    x = np.array([np.inf, np.nan, 1, -0.0, 1e-9], "float32")
    graph = graph_of(lambda x: (x * 0, x - x, x + 0, G.cast(G.cast(x, "float16"), "float32")), x)
    with np.errstate(all="ignore"):
        wanted = x * 0, x - x, x + 0, x.astype("float16").astype("float32")
    for got, expected in zip(graph.compile().run([x]), wanted, strict=True):
        np.testing.assert_array_equal(got, expected)
        assert np.signbit(got[3]) == np.signbit(expected[3])


def test_a_scale_runs_in_the_epilogue_and_so_does_not_cancel():
    x, w = np.full((4, 64), 100, "float32"), np.ones((64, 16), "float32")
    x[:, 0] += np.arange(4) / 8
    mean, scale = np.float32(6400), np.float32(1 / 0.03)
    executable = graph_of(lambda x: (x @ w - mean) * scale, x).compile()
    assert len(executable.kernels) == 1
    np.testing.assert_allclose(*executable.run([x]), (x @ w - mean) * scale, 1e-6)


def test_batch_norm_needs_no_kernel_of_its_own():
    for group in fuse(optimized(residual_network(), normal(1, 3, 8, 8))):
        names = [node.primitive.name for node in group.nodes]
        assert "subtract" not in names or "product" in names


def test_a_convolutional_network_converts_its_layout_only_at_the_edges():
    first, depthwise, grouped = normal(8, 3, 3, 3), normal(8, 1, 3, 3), normal(8, 8, 1, 1)

    def network(x):
        y = G.conv(G.silu(G.conv(x, first)), depthwise, padding=1, groups=8)
        y = y * G.sigmoid(G.mean(y, (2, 3), keepdims=True))
        y = G.repeat(G.avg_pool(G.concatenate([y, G.relu(y)], 1), 2), 2, 3)
        return G.conv(y, grouped, groups=2)

    assert primitives(optimized(network, normal(2, 3, 8, 8))).count("transpose") == 1


@pytest.mark.parametrize(
    "function",
    [
        G.softmax,
        G.gelu,
        lambda x: G.layer_norm(x, normal(6), normal(6)),
        lambda x: G.rms_norm(x + 1),
        lambda x: G.tanh(G.transpose(x)) * 2 + 1,
        lambda x: G.gelu(x @ normal(6, 6) + normal(6)) + x,
        lambda x: G.reshape(G.reshape(x, (-1, 6)) @ normal(6, 6), x.shape) + x,
        lambda x: G.attention(x, x, x, np.tri(5, dtype=bool)),
        lambda x: G.softmax(x @ G.transpose(x, (0, 1, 3, 2)) / 2) @ x,
        lambda x: G.relu(G.conv(x, normal(4, 3, 3, 3), normal(4), padding=1)),
    ],
)
def test_it_comes_out_as_one_kernel(function):
    assert len(fuse(optimized(function, normal(2, 3, 5, 6)))) == 1


def test_an_encoder_layer_has_a_kernel_for_each_weight_one_for_attention_and_one_for_the_norm():
    assert len(fuse(optimized(encoder_layer(), normal(2, 5, 16)))) == 7


def test_a_deep_graph_needs_no_deep_stack_and_no_large_kernel():
    def chain(x):
        for n in range(1200):
            x = G.transpose(G.sin(x)) if n % 2 else G.reshape(x + n, x.shape[::-1])
        return x

    groups = fuse(graph_of(chain, normal(4, 6)).optimized())
    assert max(len(group.nodes) for group in groups) <= 200


def test_the_verifier_finds_a_node_of_the_wrong_type():
    x = G.input("x", (2, 3))
    G.verify(G.Graph([x], x + 1))
    with pytest.raises(InternalError, match=r"should have the type float32\[2, 3\]"):
        G.verify(G.Graph([x], replace(x + 1, shape=(3, 2))))


def test_a_graph_prints_a_line_for_each_node():
    x = G.input("x", (2, 3))
    assert repr(G.Graph([x], {"y": G.relu(x[:, 1:] @ normal(2, 5))})).splitlines() == [
        "graph model(x: float32[2, 3]):",
        "    %0: float32[2, 2] = slice(x, spans=[0:2, 1:3])",
        '    %1: float32[2, 5] = product(%0, $c0: float32[2, 5], subscripts="ab,bc->ac")',
        "    %2: float32[2, 5] = maximum(%1, 0.0)",
        "    return y=%2",
    ]


def test_names_stay_text_in_the_picture(tmp_path):
    x = G.input("<script>&\0重み", (2,))
    G.Graph([x], {'"]]>': G.exp(x)}).to_svg(tmp_path / "graph.svg")
    texts = [x.text for x in ElementTree.parse(tmp_path / "graph.svg").iterfind(".//{*}text")]
    assert texts[::2] == ["<script>&\ufffd重み", "exp", '"]]>']
