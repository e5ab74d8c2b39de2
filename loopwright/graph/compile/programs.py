"""Turns a fusion group into a `te` program, by composing its primitives' definitions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwright import ops, te
from loopwright.graph.compile.fusion import FusionGroup
from loopwright.graph.ir.node import CONSTANT, KERNEL, Array, Kind, Node, compact, constant, type_of
from loopwright.graph.ops.views import SLICE
from loopwright.ir import Expr, Load, Program
from loopwright.ir.tensor import Compute, Constant
from loopwright.ir.visit import rewrite_loads, substitute


class Argument(NamedTuple):
    node: Node
    offset: int = 0  # in bytes


class KernelProgram(NamedTuple):
    """A program that takes `arguments` and then `results`. `weights` has its constants' nodes."""

    program: Program
    arguments: Sequence[Argument]
    results: Sequence[Node | None]  # None for an output that the graph does not use
    weights: Mapping[Constant, Node]


def define(group: FusionGroup, is_for_cpu: bool) -> KernelProgram:
    """Returns the program of a group.

    Groups that differ only in the values of their constants, or in where a slice starts, get equal
    programs, and so share their code and their tuning records.
    """
    first = group.outputs[0]
    if first.primitive is KERNEL:
        call, used = first.params["call"], {x.params["result"]: x for x in group.outputs}
        results = [used.get(n) for n in range(len(call.types))]
        return KernelProgram(call.program, list(map(Argument, first.operands)), results, {})
    writer = _ProgramBuilder(group, is_for_cpu)
    for node in group.nodes:
        writer.add(node)
    program = Program([*writer.arguments, writer.tensors[first]])
    return KernelProgram(program, list(writer.arguments.values()), [first], writer.weights)


class _ProgramBuilder:
    def __init__(self, group: FusionGroup, is_for_cpu: bool) -> None:
        self.tensors: dict[Node, te.Tensor] = {}
        self.arguments: dict[te.Tensor, Argument] = {}
        self.weights: dict[Constant, Node] = {}
        self._views: set[te.Tensor] = set()
        # A GPU stages its operands anyway, and copies an argument whole if it is not aligned.
        products = (x for x in group.nodes if x.kind is Kind.CONTRACTION and is_for_cpu)
        self._packed = {x for product in products for x in product.operands}
        self._movable = set(group.inputs if is_for_cpu else ())

    def add(self, node: Node) -> None:
        assert node.primitive.define
        params, (first, *_) = node.params, node.operands
        if node.primitive is SLICE and first in self._movable:
            starts = [min(x[0], x[-1]) for x in params["ranges"]]
            pairs = zip(params["ranges"], starts, strict=True)
            params = {"ranges": tuple(range(x.start - n, x.stop - n, x.step) for x, n in pairs)}
            offset = int(np.ravel_multi_index(starts, first.shape)) * first.dtype.itemsize
            operands: list[Any] = [self._argument(first, offset)]
        else:
            operands = [self._operand(x, node) for x in node.operands]
        tensor = node.primitive.define(*operands, **params)
        is_product = node.kind is Kind.CONTRACTION
        self.tensors[node] = _with_views_inlined(tensor, self._views) if is_product else tensor
        self._views.update([tensor] if node.kind is Kind.VIEW else [])

    def _operand(self, node: Node, reader: Node) -> te.Tensor | Expr:
        if node.primitive is CONSTANT and reader.kind is Kind.ELEMENTWISE and not node.ndim:
            return _number(node.params["array"])
        if node not in self.tensors:
            is_constant = node.primitive is CONSTANT
            self.tensors[node] = self._constant(node) if is_constant else self._argument(node)
        return self.tensors[node]

    def _constant(self, node: Node) -> te.Tensor:
        least = compact(array := node.params["array"])
        if least.size <= 1:
            return ops.full(node.shape, _number(array), node.dtype)
        if node in self._packed:
            self.weights[op := Constant("weights", array)] = node
            return op.output(0)
        if least.shape == node.shape:
            return self._argument(node)
        return ops.broadcast_to(self._argument(constant(least)), node.shape)

    def _argument(self, node: Node, offset: int = 0) -> te.Tensor:
        tensor = te.placeholder(node.shape, node.dtype, f"x{len(self.arguments)}")
        self.arguments[tensor] = Argument(node, offset)
        return tensor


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
