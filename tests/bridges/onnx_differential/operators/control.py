"""Branches, loops, sequences and optionals."""

import numpy as np
import onnx.parser

from tests.bridges.onnx_differential import values
from tests.bridges.onnx_differential.drawing import code, recipe
from tests.bridges.onnx_differential.operators.shapes import resized


def body(text, d):
    """A graph, in which T stands for a tensor of the drawn dtype and of any shape."""
    element = onnx.TensorProto.DataType.Name(code(d.dtype)).lower()
    return onnx.parser.parse_graph(f"body {text}".replace("T ", f"{element}[] "))


def numbers(d, shape):
    return d.tensor(shape, values.summable)


@recipe("If")
def branch(d):
    d.dtype = np.dtype(d.pick("float32", "float64", "int32"))
    (x,) = d.node(numbers(d, d.shape()), operator="Identity")
    branches = (body(f"() => (T r) {{ r = {name} ({x}) }}", d) for name in ("Neg", "Abs"))
    d.node(
        d.tensor(d.pick((), (1,)), dtype=bool),
        then_branch=next(branches),
        else_branch=next(branches),
    )


@recipe("Loop")
def loop(d):
    """With no rounds, the shape of what is stacked is undefined."""
    d.opset, d.dtype = max(d.opset, 11), np.dtype(d.pick("float32", "float64", "int32"))
    (last,) = d.node(d.tensor((), values.between(0, 4), "int64"), operator="Identity")
    steps = f"{{ more = Less (i, {last}) next = Add (s, s) seen = Neg (s) }}"
    count = d.maybe(d.tensor((), values.between(1, 4), "int64"))
    graph = body(f"(int64 i, bool c, T s) => (bool more, T next, T seen) {steps}", d)
    d.node(count, d.maybe(np.True_), numbers(d, d.shape(0, 2)), body=graph, outputs=2)


@recipe("Scan")
def scan(d):
    d.opset, d.dtype = max(d.opset, 9), np.dtype(d.pick("float32", "float64", "int32"))
    shape = d.shape(1, 3, least=1)
    axis = d.axis(len(shape))
    d.node(
        numbers(d, np.delete(shape, axis).tolist()),
        numbers(d, shape),
        body=body("(T s, T x) => (T next, T seen) { next = Sub (x, s) seen = Neg (next) }", d),
        num_scan_inputs=1,
        scan_input_axes=[axis],
        scan_input_directions=d.maybe([d.int(0, 1)]),
        scan_output_axes=d.maybe([d.axis(len(shape))]),
        scan_output_directions=d.maybe([d.int(0, 1)]),
        outputs=2,
    )


def sequence(d, shapes):
    return d.node(*map(d.tensor, shapes), operator="SequenceConstruct")[0]


@recipe("SequenceAt SequenceErase SequenceInsert SequenceLength")
def item(d):
    count = d.int(1, 3)
    items, position = sequence(d, [d.shape() for _ in range(count)]), d.int(-count, count - 1)
    position = np.int32(position) if d.operator == "SequenceAt" else d.maybe(position)
    d.node(items, tensor=d.tensor(d.shape()), position=position)


@recipe("SequenceEmpty+SequenceInsert")
def first_item(d):
    x = d.tensor(d.shape(), dtype=d.pick("float32", "int64"))
    d.node(*d.node(dtype=code(x.dtype)), x, operator="SequenceInsert")


@recipe("SequenceMap")
def sequence_map(d):
    items = sequence(d, [d.shape() for _ in range(d.int(1, 3))])
    d.node(items, d.tensor(()), body=body("(T a, T b) => (T r) { r = Sub (a, b) }", d))


@recipe("ConcatFromSequence")
def concat(d):
    shape, is_new = d.shape(1), d.flag()
    axis = d.axis(len(shape) + bool(is_new))
    shapes = [shape if is_new else resized(shape, axis, d.extent()) for _ in range(d.int(1, 3))]
    d.node(sequence(d, shapes), axis=axis, new_axis=is_new)


@recipe("SplitToSequence")
def split(d):
    axis = d.axis(len(shape := d.shape(1, least=1)))
    extent, first = min(shape[axis], 6), d.int(0, min(shape[axis], 6))
    sizes = d.pick(None, d.int(1, 4), [first, extent - first])
    d.node(d.tensor(resized(shape, axis, extent)), sizes, axis=axis, keepdims=d.flag())


@recipe("OptionalGetElement OptionalHasElement")
def optional(d):
    d.node(*d.node(d.tensor(d.shape()), operator="Optional"))
