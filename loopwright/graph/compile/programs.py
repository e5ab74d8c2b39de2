"""Turns a fusion group into a `te` program, by composing its primitives' definitions."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwright import ops, te
from loopwright.graph.compile.constants import Constants
from loopwright.graph.compile.fusion import FusionGroup
from loopwright.graph.compile.kernel_sizes import KernelSizes
from loopwright.graph.ir.node import (
    CONSTANT,
    KERNEL,
    Array,
    Kind,
    Node,
    Shape,
    compact,
    constant,
    is_symbolic,
    type_of,
)
from loopwright.graph.ops.views import SLICE
from loopwright.ir import Expr, Load, Program
from loopwright.ir.expr import Var, are_same, index, size_variable
from loopwright.ir.sizes import Dim
from loopwright.ir.small_sums import SmallSums
from loopwright.ir.tensor import Compute, Constant
from loopwright.ir.visit import rewrite_loads, substitute
from loopwright.target import Target


class Argument(NamedTuple):
    node: Node
    offset: int = 0  # in bytes


class KernelProgram(NamedTuple):
    """A program that takes `arguments`, its results, and then the variables in `sizes`."""

    program: Program
    arguments: Sequence[Argument]
    weights: Mapping[Constant, Node]  # the value for each constant, which may hold another
    sizes: Mapping[Var, Dim]  # with the graph's size that each stands for


class Definer:
    """Defines the programs of a graph. A group like an earlier one takes that one's program."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[FusionGroup, KernelProgram]] = {}

    def __call__(self, group: FusionGroup, target: Target) -> KernelProgram:
        if (key := (_structure(group, target), target)) not in self._known:
            self._known[key] = group, define(group, target)
        first, made = self._known[key]
        twins = dict(zip(first.inputs, group.inputs, strict=True))
        if first is group or not all(x.node in twins for x in made.arguments):
            return made if first is group else define(group, target)
        arguments = [x._replace(node=twins[x.node]) for x in made.arguments]
        weights = {op: twins[x] for op, x in made.weights.items()}
        return made._replace(arguments=arguments, weights=weights)


def _structure(group: FusionGroup, target: Target) -> Hashable:
    """Returns all that a group's program depends on."""
    numbers = {x: n for n, x in enumerate((*group.inputs, *group.nodes))}
    constants = Constants(group, target)

    def of_input(x: Node) -> Hashable:
        if x.primitive is not CONSTANT:
            return type_of(x)
        least = compact(x.params["array"])
        return (
            type_of(x),
            least.shape,
            constants.is_literal(x) and least.tobytes(),
            constants.bounds(x),
            constants.small_sums.get(x),
        )

    def of_node(x: Node) -> Hashable:
        params = (repr(y) if isinstance(y, float) else y for y in x.params.values())
        return x.primitive, *params, *map(numbers.get, x.operands)

    return *map(of_input, group.inputs), *map(of_node, group.nodes)


def define(group: FusionGroup, target: Target) -> KernelProgram:
    """Returns the program of a group.

    Groups that differ only in the values of their constants, or in where a slice starts, get equal
    programs, and so share their code and their tuning records.
    """
    first = group.outputs[0]
    if first.primitive is KERNEL:
        program = first.params["call"].program
        given = zip(program.tensors, first.operands, strict=False)
        pairs = (pair for x, y in given for pair in zip(x.extents, y.shape, strict=True))
        sizes = {var: n for extent, n in pairs if (var := size_variable(extent)) is not None}
        return KernelProgram(program, list(map(Argument, first.operands)), {}, sizes)
    writer = _ProgramBuilder(group, target)
    for node in group.nodes:
        writer.add(node)
    program = Program([*writer.arguments, writer.tensors[first], *writer.sizes.values])
    return KernelProgram(program, [*writer.arguments.values()], writer.weights, writer.sizes.values)


class _ProgramBuilder:
    def __init__(self, group: FusionGroup, target: Target) -> None:
        self.tensors: dict[Node, te.Tensor] = {}
        self.arguments: dict[te.Tensor, Argument] = {}
        self.weights: dict[Constant, Node] = {}
        self.sizes = KernelSizes(group.inputs, group.nodes)
        self._views: set[te.Tensor] = set()
        # A GPU copies an argument whole if it is not aligned.
        self._constants = Constants(group, target)
        self._movable = set(() if target.gpu else group.inputs)

    def add(self, node: Node) -> None:
        assert node.primitive.define
        params = {name: self.sizes(x) for name, x in node.params.items()}
        if node.primitive is SLICE and (offset := self._offset(node)) is not None:
            spans = (x._replace(start=x.start - min(x.start, x.last)) for x in params["spans"])
            params = {"spans": tuple(spans)}
            operands: list[Any] = [self._argument(node.operands[0], offset)]
        else:
            operands = [self._operand(x, node) for x in node.operands]
        tensor = node.primitive.define(*operands, **params)
        if node.kind is Kind.CONTRACTION:
            tensor = _with_views_inlined(tensor, self._views)
        self._views.update([tensor] if node.kind is Kind.VIEW else [])
        if node.symbols and not are_same(tensor.extents, _indices(shape := self.sizes(node.shape))):
            # The extents are equal, but `te` may not be able to prove it.
            tensor = te.compute(shape, tensor.__call__, name=tensor.name)
            self._views.update([tensor] if node.kind is Kind.VIEW else [])
        self.tensors[node] = tensor

    def _offset(self, node: Node) -> int | None:
        """Returns the bytes by which to move the argument of a slice, if that can be done."""
        (whole,) = node.operands
        if whole not in self._movable or node.symbols or is_symbolic(whole.shape):
            return None
        starts = [min(x.start, x.last) for x in node.params["spans"]]
        return int(np.ravel_multi_index(starts, whole.shape)) * whole.dtype.itemsize

    def _operand(self, node: Node, reader: Node) -> te.Tensor | Expr:
        if self._constants.is_literal(node) and reader.kind is Kind.ELEMENTWISE and not node.ndim:
            return _number(node.params["array"])
        if node not in self.tensors:
            is_constant = node.primitive is CONSTANT
            self.tensors[node] = self._constant(node) if is_constant else self._argument(node)
        return self.tensors[node]

    def _constant(self, node: Node) -> te.Tensor:
        least = compact(array := node.params["array"])
        if self._constants.is_literal(node):
            literal = self._literal(node, least)
            self._views.add(literal)
            return literal
        if node in self._constants.weights and least.size > 1:
            runs = self._constants.small_sums.get(node)
            op = SmallSums("weights", array, *runs) if runs else Constant("weights", array)
            self.weights[op] = node
            tensor = op.output(0)
        elif least.shape == node.shape:
            tensor = self._argument(node)
        else:
            tensor = ops.broadcast_to(self._argument(constant(least)), node.shape)
        if (bounds := self._constants.bounds(node)) is None:
            return tensor
        return ops.elementwise(lambda x: te.max(te.min(x, bounds[1]), bounds[0]), tensor)

    def _literal(self, node: Node, least: Array) -> te.Tensor:
        if least.size <= 1:
            return ops.full(node.shape, _number(least), node.dtype)
        axis, (first, second) = least.shape.index(least.size), least.flat[:2].tolist()

        def element(*at: Expr) -> Any:
            return (at[axis] * (second - first) + first).astype(node.dtype)

        steps: te.Tensor = te.compute(node.shape, element, name="shifts")
        return steps

    def _argument(self, node: Node, offset: int = 0) -> te.Tensor:
        tensor = te.placeholder(self.sizes(node.shape), node.dtype, f"x{len(self.arguments)}")
        self.arguments[tensor] = Argument(node, offset)
        return tensor


def _indices(shape: Shape) -> list[Expr]:
    return [index(n) if isinstance(n, int) else n for n in shape]


def _number(array: Array) -> Expr:
    return te.const(array.flat[0].item() if array.size else 0, array.dtype)


def _with_views_inlined(product: te.Tensor, views: set[te.Tensor]) -> te.Tensor:
    """Inlines views into a product, so that `te.winograd` can recognize a convolution."""

    def direct(load: Load) -> Expr:
        if load.source not in views:
            return load
        view: Any = load.source.op
        point = dict(zip(view.axis, load.indices, strict=True))
        return rewrite_loads(substitute(view.body[0], point), direct)

    assert isinstance(product.op, Compute)
    return product.op.mapped(lambda value: rewrite_loads(value, direct)).output(0)


def title(group: FusionGroup) -> str:
    """Describes a kernel and its result, as in "pad, product, add: float32[1, 56, 56, 64]"."""
    steps = [x for x in group.nodes if x.kind is not Kind.VIEW] or group.nodes
    names = list(dict.fromkeys(str(x.params.get("call", x.primitive)) for x in steps))
    products = (x for x in steps if x.kind is Kind.CONTRACTION)
    operands = "".join(f" of {list(x.operands[1].shape)}" for x in list(products)[:1])
    text = ", ".join(name + operands * (name == "product") for name in names)
    return f"{text}: {type_of(group.outputs[0])}"
