import json

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import integers, matmul, plainly


def dense(weights, name="W"):
    X, W = te.placeholder((3, 4), name="X"), te.constant(weights, name=name)
    k = te.reduce_axis((0, 4), name="k")
    Y = te.compute((3, 5), lambda i, j: te.sum(X[i, k] * W[k, j], axis=k))
    return [X, te.compute((3, 5), lambda i, j: te.if_then_else(j < 4, Y[i, j], -np.inf))]


def test_a_program_computes_the_same_after_a_trip_through_json():
    x, w = integers(3, 4), integers(4, 5)
    program = te.Program(dense(w))
    copy = te.Program.from_json("\ufeff" + program.to_json() + "\r\n")
    assert copy.key == program.key
    expected = np.where(np.arange(5) < 4, x @ w, -np.inf)
    np.testing.assert_array_equal(plainly(copy.args, x), expected)


def test_the_key_ignores_names_and_the_values_of_constants():
    first, second = dense(integers(4, 5)), dense(integers(4, 5, seed=1), name="other")
    assert te.Program(first).key == te.Program(second).key


def test_the_key_tells_shapes_types_and_argument_orders_apart():
    A, B, C = matmul(4, 4, 4)
    programs = [[A, B, C], [B, A, C], matmul(4, 5, 4), matmul(4, 4, 4, "float64")]
    assert len({te.Program(args).key for args in programs}) == 4


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1}', '{"version": 1, "nodes": [3]}'])
def test_damaged_json_is_refused(text):
    with pytest.raises(lw.LoopwrightError, match="not a valid program"):
        te.Program.from_json(text)


def test_a_newer_format_is_named():
    document = json.loads(te.Program(matmul(2, 2, 2)).to_json())
    with pytest.raises(lw.LoopwrightError, match="format version 99"):
        te.Program.from_json(json.dumps({**document, "version": 99}))
