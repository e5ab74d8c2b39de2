"""A quick sample of the random comparison with ONNX Runtime, and checks that it can fail."""

import dataclasses

import numpy as np
import onnx
import pytest

from loopwright import graph as G
from loopwright.bridges.onnx.converters import CONVERTERS
from tests.bridges.onnx_differential.judging import (
    NAMES,
    OBSTRUCTED,
    RIGHT,
    SETTLED,
    TRACED,
    WRONG,
    outcomes,
)

PARTS = {"Optional", "SequenceConstruct"}  # they make the inputs of other recipes


def wrong(found):
    return [x.detail for x in found if x.verdict == WRONG]


def drawn(name, rounds, in_numpy):
    numbers = range(NAMES.index(name), rounds * len(NAMES), len(NAMES))
    return [x for number in numbers for x in outcomes(0, number, in_numpy)]


def test_every_operator_that_can_be_imported_has_a_recipe():
    schemas = onnx.defs.get_all_schemas()
    functions = {x.name for x in schemas if x.has_function or x.has_context_dependent_function}
    standard = {name for name, converter in CONVERTERS.items() if converter.is_standard}
    assert {*standard, *functions} == PARTS.union(*(name.split("+") for name in NAMES))


@pytest.mark.parametrize("name", NAMES)
def test_a_converter_agrees_with_onnx_runtime(name):
    found = drawn(name, 3, in_numpy=True)
    assert wrong(found) == []
    verdicts = {x.verdict for x in found}
    assert verdicts & {RIGHT, SETTLED}
    if OBSTRUCTED in verdicts and "Sequence" not in name:  # a graph cannot give a sequence
        assert TRACED in verdicts


@pytest.mark.parametrize("name", [x for x in NAMES[::4] if x != "RoiAlign"])  # which is slow
def test_a_compiled_model_agrees_with_onnx_runtime(name):
    assert wrong(drawn(name, 1, in_numpy=False)) == []


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("Relu", lambda x: G.where(G.greater(x, 0), x, 0)),  # it drops NaN
        ("Exp", lambda x: G.multiply(G.exp(x), 1.0001)),
        ("Sin", lambda x: G.multiply(G.sin(x), 1.0001)),  # a departure covers Sin
        ("Neg", lambda x: G.subtract(0, x)),  # it loses the sign of zero
    ],
)
def test_a_planted_fault_is_found(name, fault, monkeypatch):
    monkeypatch.setitem(CONVERTERS, name, dataclasses.replace(CONVERTERS[name], function=fault))
    with np.errstate(all="ignore"):
        assert any(" differ, first at " in x for x in wrong(drawn(name, 6, in_numpy=True)))
