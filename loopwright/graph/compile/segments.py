"""Compiles consecutive native steps into a segment, and gives it its parameters."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from loopwright import dtypes, te
from loopwright.codegen.llvm.sequence import Address, Block, Move, Write
from loopwright.driver.sequences import SequenceCode
from loopwright.graph.compile.kernels import KernelCompiler
from loopwright.graph.compile.planning import NativeStep
from loopwright.graph.compile.sequencing import Home, Linker, Sequencer
from loopwright.graph.ir.inputs import size_sources
from loopwright.graph.ir.node import Node
from loopwright.graph.ops.views import storage
from loopwright.graph.runtime.segments import SegmentCode
from loopwright.ir import Buffer, Function
from loopwright.ir.expr import Expr, Var, index
from loopwright.ir.size_expressions import to_expr
from loopwright.ir.sizes import Condition, Symbol, symbols_in
from loopwright.ir.stmt import NOTHING


class SegmentPlan(NamedTuple):
    """Consecutive steps for one target, with the named nodes that go in and come out."""

    steps: Sequence[NativeStep]
    inputs: Sequence[tuple[str, Node]]
    outputs: Sequence[tuple[str, Node]]
    sizes: Sequence[Symbol]  # those that are known when it starts
    requirements: Sequence[Condition]
    updated: Mapping[Node, Node]  # inputs, each with the result that is written over it


def compile_segment(
    name: str,
    plan: SegmentPlan,
    kernels: KernelCompiler,
    advance: Callable[[], None],
) -> SegmentCode:
    """Compiles the kernels of `plan` and lays out their memory. It calls `advance` after each.

    The function takes the inputs, the outputs, and the sizes that no input gives. An output whose
    shape depends on data is two parameters, to which the function writes its address and its shape.
    """
    variables = {x: te.var(x.name) for x in plan.sizes}

    def buffer(name: str, node: Node) -> Buffer:
        extents = tuple(to_expr(n, variables) for n in node.shape)
        return Buffer(name, dtypes.parse(node.dtype), extents)

    inputs, read = [buffer(*pair) for pair in plan.inputs], [x for _, x in plan.inputs]
    outputs, homes, allocated = list[Buffer](), list[Home](), list[tuple[int, str]]()
    for own, node in plan.outputs:
        if variables.keys() >= set(symbols_in(node.shape)):
            outputs.append(buffer(own, node))
            homes.append(Address(outputs[-1]))
        else:
            allocated.append((len(inputs) + len(outputs), dtypes.parse(node.dtype).name))
            outputs += _words(own), _words(f"{own}_shape", index(node.ndim))
            homes.append(Block(is_result=True))

    linker, written = Linker(kernels, advance), [x for _, x in plan.outputs]
    given = zip(map(storage, read + written), [*map(Address, inputs), *homes], strict=True)
    known: dict[Hashable, Home] = dict(given)
    known |= {new: known[old] for old, new in plan.updated.items()}
    sequencer = Sequencer(linker, known, dict(variables), plan.requirements)
    body = sequencer.statements(plan.steps, plan.updated)
    blocks = [(x, home) for x, home in zip(written, homes, strict=True) if isinstance(home, Block)]
    for (position, _), (node, block) in zip(allocated, blocks, strict=True):
        pointer, shape = map(Address, outputs[position - len(inputs) :][:2])
        extents = [to_expr(n, sequencer.sizes) for n in node.shape]
        body += [
            Move(pointer, block),
            *(Write(shape.plus(8 * d), n) for d, n in enumerate(extents)),
        ]

    extra = [x for x in plan.sizes if x not in size_sources(read)]
    params: tuple[Buffer | Var, ...] = (*inputs, *outputs, *(variables[x] for x in extra))
    updated = tuple(x for x, node in zip(inputs, read, strict=True) if node in plan.updated)
    function = Function(name, params, (*updated, *outputs), NOTHING)
    notes = tuple(linker.checks), tuple(linker.conditions), tuple(allocated)
    sequence = SequenceCode(function, body, linker.constants, updated, *notes)
    kernel_parts = kernels.target, sequence, linker.callees, linker.infos
    return SegmentCode(read, written, extra, *kernel_parts, *sequencer.memory)


def _words(name: str, *extents: Expr) -> Buffer:
    return Buffer(name, dtypes.INT64, extents)
