"""Plans how a graph will run: its kernels and host steps in order, each kernel as `te`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from loopwright.graph.compile.fusion import FusionGroup, fuse
from loopwright.graph.compile.programs import KernelProgram, define
from loopwright.graph.ir.dataflow import AnyGraph, Dataflow
from loopwright.graph.ir.node import Kind, Node
from loopwright.graph.ops.pointwise import copy
from loopwright.graph.ops.views import storage
from loopwright.graph.passes import optimize
from loopwright.ir import Call, nodes
from loopwright.target import Target


class KernelTask(NamedTuple):
    """A group that is a kernel, with its program and the target that runs it."""

    group: FusionGroup
    definition: KernelProgram
    target: Target


class ExecutionPlan(NamedTuple):
    """An optimized graph and its steps. A step is a kernel, or a group that runs in Python."""

    graph: Dataflow
    steps: Sequence[KernelTask | FusionGroup]

    @staticmethod
    def of(graph: Dataflow, target: Target) -> ExecutionPlan:
        optimized = _with_own_outputs(optimize(graph, target))
        return ExecutionPlan(
            optimized, [x if x.is_on_host else _task(x, target) for x in fuse(optimized)]
        )

    def tasks_for(self, target: Target) -> list[KernelTask]:
        return [x for x in self.steps if isinstance(x, KernelTask) and x.target == target]


def _task(group: FusionGroup, target: Target) -> KernelTask:
    """Makes the task for a group. One that calls a C function goes to the CPU, even for a GPU."""
    definition = define(group, is_for_cpu=not target.gpu)
    parts = (x for op in definition.program.operations for x in nodes(*op.expressions))
    if target.gpu and any(isinstance(x, Call) for x in parts):
        return _task(group, target.host)
    return KernelTask(group, definition, target)


def _with_own_outputs(graph: AnyGraph) -> AnyGraph:
    """Copies each output that would share memory with an input, a constant or another output."""
    outputs, taken = [], set[Node]()
    for node in graph.outputs.values():
        is_shared = storage(node) in taken or storage(node).kind is Kind.SOURCE
        outputs.append(Node.of(copy.primitive, [node], {}) if is_shared else node)
        taken.add(storage(node))
    return graph.with_outputs(outputs)
