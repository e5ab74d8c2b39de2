"""Narrow weights stay narrow through the passes, and give the results that wide ones would."""

import ml_dtypes
import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright import te
from loopwright.graph.passes import optimize
from tests.graph.support import compiled_matches, graph_of, normal
from tests.support import call, integers


def constants(graph, target="llvm"):
    nodes = optimize(graph, target).nodes
    return {x.dtype.name for x in nodes if x.primitive.name == "constant" and x.size > 999}


def test_float32_weights_that_were_bfloat16_are_kept_so_but_only_if_all_are():
    weights, x = normal(300, 256).astype(ml_dtypes.bfloat16).astype(np.float32), normal(3, 256)
    weights[5, :3] = np.inf, -0.0, 2.0**-130
    assert constants(graph_of(lambda x: x @ weights.T, x)) == {"bfloat16"}
    compiled_matches(lambda x: x @ weights.T, x, tolerance=1e-6)
    weights[-1, -1] = 1 + 2.0**-20
    assert constants(graph_of(lambda x: x @ weights.T, x)) == {"float32"}


@pytest.mark.parametrize(
    "view",
    [
        lambda w: G.transpose(G.reshape(w, (96, 128))),
        lambda w: G.reshape(G.transpose(w, (1, 2, 0)), (128, 96)),
        lambda w: G.transpose(G.reshape(w[::-1], (96, 128)))[:, 3:80],
        lambda w: G.reshape(w, (128, 96)),
    ],
)
def test_views_of_decoded_weights(view):
    steps, scales = integers(96, 4, 32, dtype="int8"), normal(96, 4, 1)

    def function(x):
        return x @ view(G.cast(G.constant(steps), "float32") * scales)

    x = normal(5, 128)
    assert constants(graph_of(function, x)) == {"int8"}
    assert constants(graph_of(function, x), "cuda -arch=sm_80") == {"float32"}
    compiled_matches(function, x)


def test_weights_that_a_loop_steps_through_are_not_widened_again_in_each_call():
    layers, x = integers(5, 128, 128) / 8, normal(2, 128)

    def function(x):
        return G.scan(lambda h, w: (G.tanh(h @ w), None), x, layers)[0]

    assert constants(graph_of(function, x)) == {"float32"}
    compiled_matches(function, x)


@pytest.mark.parametrize("dtype", ["int8", "float16"])
@pytest.mark.parametrize("subscripts", ["ij,ij->i", "ij,ij->", "ij,ij->j"])
def test_narrow_weights_that_are_read_only_once(subscripts, dtype):
    weights = G.constant(integers(70, 130, dtype=dtype))
    compiled_matches(lambda x: G.einsum(subscripts, x, G.cast(weights, "float32")), normal(70, 130))


def test_pack_can_do_the_arithmetic_that_its_axes_determine():
    w, s, a = integers(21, 10, dtype="int8"), integers(10), integers(7, 21)
    A, W, S = (te.placeholder(x.shape, x.dtype, name) for x, name in ((a, "A"), (w, "W"), (s, "S")))
    k = te.reduce_axis((0, 21))
    C = te.compute((7, 10), lambda i, j: te.sum(A[i, k] * (W[k, j].astype("float32") * S[j]), k))
    schedule = te.create_schedule(C.op)
    panel, column = schedule[C].split(C.op.axis[1], 4)
    assert schedule.pack(W, C, [panel, k, column], hoist=True).dtype == "float32"
    assert {x.name for x in schedule[C].op.input_tensors} == {"A", "W.packed"}
    args = [A, W, S, C]
    np.testing.assert_array_equal(call(lw.build(schedule, args), args, a, w, s), a @ (w * s))
