"""A recipe takes a `Draw`, chooses shapes and attributes with it, and adds a node to it."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

from loopwright.bridges.onnx.converters import NEWEST_OPSET
from tests.bridges.onnx_differential import values
from tests.bridges.onnx_differential.tolerances import BITS
from tests.bridges.onnx_support import DOMAINS, opsets

FIRST_RUN, LAST_RUN = 7, 28  # the opsets that ONNX Runtime runs
FLOATS = ["float32", "float64", "float16"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


RECIPES = {}


def recipe(names, tolerance=BITS):
    """A name such as "Conv+Relu" is a recipe for several nodes. The first decides the opset."""

    def enter(function):
        RECIPES.update(dict.fromkeys(names.split(), (function, tolerance)))
        return function

    return enter


class Tensor(NamedTuple):
    shape: tuple
    dtype: np.dtype
    values: Callable
    is_fixed: bool = False  # it has one value, which decides a shape or the like

    def draw(self, rng):
        return np.asarray(self.values(rng, self.shape, self.dtype))


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@cache
def versions(operator):
    """The opsets at which an operator changes, and then the first that cannot be drawn."""
    schemas = [x for x in defs.get_all_schemas_with_history() if x.name == operator]
    starts = {max(x.since_version, FIRST_RUN) for x in schemas if not x.deprecated}
    ends = [x.since_version for x in schemas if x.deprecated and x.since_version > max(starts)]
    return [*sorted(n for n in starts if n <= NEWEST_OPSET), min(ends, default=NEWEST_OPSET + 1)]


class Draw:
    def __init__(self, name, rng):
        self.operator, self.rng = name.partition("+")[0], rng
        self.tolerance = RECIPES[name][1]
        starts = versions(self.operator)
        n = max(self.ints(2, 0, len(starts) - 2))  # later versions have more to draw
        self.opset = self.int(starts[n], max(min(starts[n + 1] - 1, LAST_RUN), starts[n]))
        self.schema = defs.get_schema(self.operator, self.opset, DOMAINS[self.operator])
        self.dtype = self.type_of(0) if self.schema.inputs else None
        self.nodes, self.tensors, self.outputs = [], {}, []

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def chance(self, odds=0.5):
        return bool(self.rng.random() < odds)

    def pick(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def maybe(self, value):
        """Often None, which leaves an attribute or an input out."""
        return value if self.chance(0.6) else None

    def flag(self):
        return self.pick(None, 0, 1, 1)

    def has(self, name):
        return name in self.schema.attributes or any(x.name == name for x in self.schema.inputs)

    def type_of(self, position):
        """One of the dtypes that the schema allows for an input, with float32 the likeliest."""
        allowed = " ".join(self.schema.inputs[position].types)
        names = [*FLOATS, "float32", "float32", *INTEGERS, "bool"]
        spelled = {x: onnx.TensorProto.DataType.Name(code(x)).lower() for x in names}
        return np.dtype(self.pick(*(x for x in names if f"({spelled[x]})" in allowed)))

    def extent(self, least=0):
        """Mostly small, and at times longer than a vector register."""
        n = self.rng.choice([0, 1, 2, 3, 4, 5, 7, 16, 19], p=np.r_[1, 6, 6, 6, 4, 3, 2, 1, 1] / 30)
        return int(max(n, least))

    def shape(self, lowest=0, highest=4, least=0):
        """Of a rank from `lowest` to `highest`, and of extents from `least` on."""
        rank = self.int(lowest, highest)
        if rank == 1 and self.chance(0.3):
            return (self.int(17, 200),)
        while np.prod(shape := tuple(self.extent(least) for _ in range(rank))) > 1000:
            pass
        return shape

    def broadcastable(self, shape):
        if self.chance(0.4):
            return shape
        return tuple(1 if self.chance(0.3) else n for n in shape[self.int(0, len(shape)) :])

    def signed(self, axis, rank):
        return axis - rank if self.opset >= 11 and self.chance() else axis

    def axis(self, rank):
        return self.signed(self.int(0, rank - 1), rank)

    def axes(self, rank, fewest=1):
        chosen = self.rng.permutation(rank)[: self.int(min(fewest, rank), rank)]
        return [self.signed(int(x), rank) for x in chosen]

    def tensor(self, shape, kind=values.anything, dtype=None):
        return Tensor(tuple(shape), np.dtype(dtype or self.dtype), kind)

    def node(self, *inputs, outputs=1, operator=None, **named):
        """Adds a node, and gives the names of its outputs. Those of the last node are the model's.

        A keyword becomes an attribute or an input, whichever this opset has, or else is dropped.
        An operand is a `Tensor`, a fixed value, the name of a result, or None.
        """
        operator = operator or self.operator
        schema = defs.get_schema(operator, self.opset, DOMAINS[operator])
        operands, attributes = dict(enumerate(inputs)), {}
        places = {x.name: n for n, x in enumerate(schema.inputs)}
        for name, value in named.items():
            if name in places:
                operands[places[name]] = value
            elif name in schema.attributes and value is not None:
                is_array = isinstance(value, np.ndarray | np.generic)
                attributes[name] = value.tolist() if is_array else value
        count = max((n + 1 for n, x in operands.items() if x is not None), default=0)
        names = [self._name(operands.get(n)) for n in range(count)]
        self.outputs = [f"y{len(self.nodes)}_{n}" for n in range(outputs)]
        node = helper.make_node(schema.name, names, self.outputs, domain=schema.domain)
        for name, value in attributes.items():
            kind = int(schema.attributes[name].type)
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        self.nodes.append(node)
        return self.outputs

    def _name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        if not isinstance(operand, Tensor):
            array = np.array(operand, getattr(operand, "dtype", np.int64))
            operand = Tensor(array.shape, array.dtype, lambda *_: array, is_fixed=True)
        self.tensors[name := f"x{len(self.tensors)}"] = operand
        return name

    def model(self):
        """The model, and the tensors that it is fed. The others are its initializers.

        A few models have only initializers, and so fold.
        """
        is_folded, fed = self.chance(0.05), {}
        for name, x in self.tensors.items():
            if not is_folded and self.chance(0.15 if x.is_fixed else 0.6 if fed else 1):
                fed[name] = x
        inputs = [helper.make_tensor_value_info(k, code(x.dtype), x.shape) for k, x in fed.items()]
        held = [
            numpy_helper.from_array(x.draw(self.rng), k)
            for k, x in self.tensors.items()
            if k not in fed
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "drawn", inputs, outputs, held)
        imports = opsets(self.operator, self.opset)
        return helper.make_model(graph, ir_version=10, opset_imports=imports), fed
