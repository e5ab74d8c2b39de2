"""The text of a graph parses back, bad text is refused by its line, and the verifier sees more."""

import random
import re
from dataclasses import replace
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright import te
from loopwright.errors import InternalError, SizeError
from loopwright.ir.sizes import Symbol, size_of
from tests.graph import test_control
from tests.graph.support import assert_parses_back, normal
from tests.graph.test_random_graphs import EXAMPLES

TEXT = """\
graph model(x: float32[n, 2], test: bool[]):
    %0: float32[extent.1, 2] = cond(test, x, sizes=[n], finds=[extent.1]):
        region if_true(arg0: float32[n, 2]):
            %1: float32[2 * n, 2] = concatenate(arg0, arg0, axis=0)
            return %1
        region if_false(arg0: float32[n, 2]):
            return arg0
    %2: float32[extent.1, 2] = add(%0, float32[2]{0.1, -2.0})
    %3: float32[extent.1, 5] = product(%2, $c0: float32[2, 5], subscripts="ab,bc->ac")
    return y=%3"""
CONSTANTS = {"c0": normal(2, 5)}


def test_a_branch_prints_its_regions_and_the_size_that_it_finds():
    x, test = G.input("x", ("n", 2)), G.input("test", (), "bool")
    y = G.cond(test, lambda: G.concatenate([x, x]), lambda: x) + np.float32([0.1, -2])
    assert str(G.Graph([x, test], {"y": y @ CONSTANTS["c0"]})) == TEXT


def test_line_ends_marks_blank_lines_and_comments_change_nothing():
    spaced = "\n".join(f"  {line}  # {n}\n" for n, line in enumerate(TEXT.splitlines()))
    for text in ("\ufeff" + TEXT.replace("\n", "\r\n"), f"\n\n{spaced}\n \t\n"):
        assert str(G.parse(text, CONSTANTS)) == TEXT


def test_sizes_with_one_name_stay_apart_and_checks_stay():
    x = G.input("x", ("size",), "int64")
    first, second = G.as_size(x[0]), G.as_size(x[1])
    graph = G.Graph([x], G.arange(first * x.size + second)).optimized()
    assert {"size.1", "size.2", "check"} <= set(re.findall(r"[\w.]+", str(graph)))
    parsed = assert_parses_back(graph)
    assert parsed.evaluate([np.array([3, 1])])[0].shape == (7,)
    with pytest.raises(SizeError, match="size is 1"):
        parsed.evaluate([np.array([3])])


def test_small_constants_keep_their_bits():
    floats = [0.1, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-40, 7.038531e-26]
    arrays = [np.array(floats, x) for x in ("f2", "f4", "f8", ml_dtypes.bfloat16)]
    arrays += [np.array([np.iinfo(x).min, np.iinfo(x).max], x) for x in ("i1", "i8", "u8")]
    arrays += [np.array([True, False]), np.uint32([0x7FC00001, 0xFFFFFFFF]).view("f4")]
    arrays += [*(x[n, ...] for x in arrays for n in (0, 1)), np.zeros((0, 3)), np.ones((1, 1))]
    graph = G.Graph([], [*arrays, np.broadcast_to(np.float32(0.3), (99, 99))])
    for got, wanted in zip(assert_parses_back(graph).evaluate([]), graph.evaluate([]), strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (
            wanted.dtype,
            wanted.shape,
            wanted.tobytes(),
        )
    assert len(G.constants_of(graph)) == 3  # the NaNs with payloads


def test_any_name_stays_text():
    names = [
        "a b",
        "nan",
        "None",
        "min",
        "return",
        "sizes",
        "float32",
        "%0",
        "n.1",
        "<重み>",
        "'\"\\\n#\0\u2028",
    ]
    inputs = [G.input(name, (name,)) for name in names]
    outputs = {name: G.pad(x, [(x.size, 0)]) for name, x in zip(names, inputs, strict=True)}
    graph = G.Graph(inputs, outputs | {"": G.arange(G.as_size(inputs[0][0] > 0, "a.1'"))}, "a\rb")
    parsed = assert_parses_back(graph)
    assert [x.shape for x in parsed.inputs.values()] == [x.shape for x in inputs]
    assert (parsed.name, list(parsed.outputs)) == (graph.name, [*names, ""])
    assert "float32['<重み>']" in "".join(ElementTree.fromstring(graph.to_svg()).itertext())


def test_the_other_primitives_parse_back():
    x, i = G.input("x", ("n", 4)), G.input("i", (2,), "int32")
    outputs = [
        *G.top_k(x, x.shape[0] // 2, 0),
        G.argmax(x, 1),
        G.cumprod(x, 0),
        G.bitcast(x, "int32"),
    ]
    outputs += [G.scatter(x, [i], 1.0, combine=x_) for x_ in (None, "add")]
    outputs += [G.where(x > 0, x, x.shape[0] - 9), G.pad(x, [(1, 0), (0, 2)], value=-np.inf)]
    graph, given = G.Graph([x, i], outputs), [normal(5, 4), np.int32([0, -1])]
    np.testing.assert_equal(assert_parses_back(graph).evaluate(given), graph.evaluate(given))


def test_a_region_that_is_told_other_sizes_parses_back():
    y, inner = G.input("y", ("m", 3), "float64"), test_control.graph_of(test_control.nested)
    graph, given = G.Graph([y], inner.evaluate([G.concatenate([y, y])])), [normal(2, 3, dtype="f8")]
    assert "sizes=[n=2 * m]" in str(graph)
    np.testing.assert_equal(assert_parses_back(graph).evaluate(given), graph.evaluate(given))


def test_calls_of_python_and_of_kernels_are_refused():
    x = G.input("x", (2,))
    for message, y in {
        "sort is a call of Python": G.host(np.sort, [x], [((2,), "float32")]),
        "Y is a call of a te kernel": G.kernel(lambda X: te.compute((2,), lambda i: X[i], "Y"), x),
    }.items():
        with pytest.raises(lw.LoopwrightError, match=f"line 2: {message}"):
            G.parse(str(G.Graph([x], y)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TEXT, "", "line 1: the text ends"),
        ("graph model", "def model", "line 1: expected 'graph'"),
        ("test: bool", "x: bool", "line 1: two inputs"),
        ("test: bool", "test: int8", "line 2: a cond needs"),
        ("cond(test, x,", "cond(test, x, x,", "line 2: the inputs of if_true"),
        (", sizes=[n]", "", "line 2: if_true uses the size n"),
        ("axis=0", "axis=2", "line 4: concatenate cannot have axis=2"),
        ("axis=0", "axle=0", "line 4: .*takes the parameters axis"),
        ("[2 * n, 2]", "[n, 2]", r"line 4: .*gives float32\[2 \* n, 2\]"),
        ("return arg0", "return x", "line 7: x is not defined"),
        ("= add(", "= __import__(", "line 8: no operation is named __import__"),
        ("float32[2]{0.1", "int8[2]{0.1", "line 8: not all of"),
        ("%2: float32", "%0: float32", "line 8: %0 is defined twice"),
        ("$c0", "$c1", "line 9: the constant c1 has no value"),
        ("c0: float32", "c0: float64", "line 9: the constant c0 must be float64"),
        ("    return y", "%4: int64[k] = arange(count=k)\nreturn y", "line 10: .*indented"),
        ("    return y", "    %4: int64[k] = arange(count=k)\n    return y", "line 10: .*size k"),
        ("y=%3", "y=%3\n\nreturn", "line 12: expected nothing"),
        ("n, 2], test", "(" * 5000 + "], test", "line 1: it nests too deeply"),
    ],
    ids=lambda x: x[:16],
)
def test_bad_text_is_refused_with_its_line(old, new, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        G.parse(TEXT.replace(old, new, 1), CONSTANTS)


def test_damaged_text_is_refused_or_is_a_valid_graph():
    programs = test_control.nested, test_control.shrinking, test_control.size_from_outside
    texts = [re.findall(r"[%\w.]+|\s+|.", str(test_control.graph_of(x))) for x in programs]
    for rng in map(random.Random, range(EXAMPLES)):
        words = list(rng.choice(texts))
        words[rng.randrange(len(words))] = rng.choice([*words, *[""] * 30])
        try:
            G.verify(G.parse("".join(words)))
        except lw.LoopwrightError as error:
            assert re.match(r"cannot read the graph: line \d+: ", str(error))


def test_the_verifier_looks_into_regions():
    x = G.input("x", ("n",))
    y = G.scan(lambda total, row: (total + row, None), 0.0, x)[0]
    (body,) = (call := y.params["call"]).regions
    (total,) = body.outputs.values()
    for message, changes in {
        "in the region body": {
            "regions": (body.with_outputs([replace(total, operands=(total > 0,) * 2)]),)
        },
        "outputs of body": {"regions": (body.with_outputs([total > 0]),)},
        "count uses the size n": {"sizes": ()},
    }.items():
        broken = replace(y, params={"call": replace(call, **changes), "result": 0})
        with pytest.raises(InternalError, match=message):
            G.verify(G.Graph([x], broken))


def test_the_verifier_finds_a_size_that_nothing_gives():
    with pytest.raises(InternalError, match="uses the size lost before anything gives it"):
        G.verify(G.Graph([], G.arange(size_of(Symbol.fresh("lost")))))
