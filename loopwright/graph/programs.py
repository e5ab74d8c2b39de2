"""Turns a group of nodes into a `te` program, through the definition of each primitive."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwright import ops, te
from loopwright.graph.fusion import Group
from loopwright.graph.node import CONSTANT, Array, Kind, Node, compact, constant, type_of
from loopwright.graph.primitives.calls import KERNEL
from loopwright.ir import Expr, Load, Program
from loopwright.ir.tensor import Compute, Constant
from loopwright.ir.visit import rewrite_loads, substitute


class Definition(NamedTuple):
    """The program takes `arguments` and then `results`. Its constants stand for `weights`."""

    program: Program
    arguments: Sequence[Node]
    results: Sequence[Node | None]  # None for an output that the graph does not use
    weights: Mapping[Constant, Node]


def define(group: Group, packs_weights: bool) -> Definition:
    """Other constants are arguments, so kernels that differ only in those are one program."""
    first = group.outputs[0]
    if first.primitive is KERNEL:
        call, used = first.params["call"], {x.params["result"]: x for x in group.outputs}
        results = [used.get(n) for n in range(len(call.types))]
        return Definition(call.program, first.operands, results, {})
    products = [x for x in group.nodes if x.kind is Kind.PRODUCT]
    packed = {x for product in products for x in product.operands if packs_weights}
    tensors: dict[Node, te.Tensor] = {}
    arguments: dict[te.Tensor, Node] = {}
    weights: dict[Constant, Node] = {}
    for node in group.inputs:
        array = node.params["array"] if node.primitive is CONSTANT else None
        least = node if array is None else constant(compact(array))
        if array is not None and least.size == 1:
            tensor = ops.full(node.shape, _number(array), node.dtype)
        elif array is not None and node in packed:
            weights[op := Constant("weights", np.ascontiguousarray(array))] = node
            tensor = op.output(0)
        else:
            least = node if least.shape == node.shape else least
            tensor = te.placeholder(least.shape, node.dtype, f"x{len(arguments)}")
            arguments[tensor] = least
        tensors[node] = (
            tensor if tensor.shape == node.shape else ops.broadcast_to(tensor, node.shape)
        )
    views: set[te.Tensor] = set()
    for node in group.nodes:
        assert node.primitive.define
        operands: list[Any] = [tensors[x] for x in node.operands]
        for n, x in enumerate(node.operands):
            if node.kind is Kind.MAP and x.primitive is CONSTANT and not x.ndim:
                operands[n] = _number(x.params["array"])
        tensor = node.primitive.define(*operands, **node.params)
        tensors[node] = _seeing_through(tensor, views) if node.kind is Kind.PRODUCT else tensor
        views.update([tensor] if node.kind is Kind.VIEW else [])
    return Definition(
        Program([*arguments, tensors[first]]), [*arguments.values()], [first], weights
    )


def _number(array: Array) -> Expr:
    return te.const(array.flat[0].item(), array.dtype)


def _seeing_through(product: te.Tensor, views: set[te.Tensor]) -> te.Tensor:
    """With its windows in its own indices, a convolution is one that `te.winograd` knows."""

    def direct(load: Load) -> Expr:
        if load.source not in views:
            return load
        view: Any = load.source.op
        point = dict(zip(view.axis, load.indices, strict=True))
        return rewrite_loads(substitute(view.body[0], point), direct)

    assert isinstance(product.op, Compute)
    return product.op.mapped(lambda value: rewrite_loads(value, direct)).output(0)


def title(group: Group) -> str:
    """What a kernel does, and what it gives, as in "pad, product, add: float32[1, 56, 56, 64]"."""
    steps = [x for x in group.nodes if x.kind is not Kind.VIEW] or group.nodes
    names = list(dict.fromkeys(str(x.params.get("call", x.primitive)) for x in steps))
    products = (x for x in steps if x.kind is Kind.PRODUCT)
    operands = "".join(f" of {list(x.operands[1].shape)}" for x in list(products)[:1])
    text = ", ".join(name + operands * (name == "product") for name in names)
    return f"{text}: {type_of(group.outputs[0])}"
