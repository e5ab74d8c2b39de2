"""Plans how a graph will run: its kernels, control flow and host steps in order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from loopwright.graph.compile.fusion import FusionGroup, fuse
from loopwright.graph.compile.programs import Definer, KernelProgram
from loopwright.graph.ir.calls import regions_of
from loopwright.graph.ir.dataflow import AnyGraph, Dataflow
from loopwright.graph.ir.node import INPUT, Kind, Node, Type, type_of
from loopwright.graph.ir.replaying import upstream
from loopwright.graph.ops.moves import GATHER, SCATTER
from loopwright.graph.ops.pointwise import copy
from loopwright.graph.ops.views import storage
from loopwright.graph.passes import optimize, without_checks
from loopwright.ir import Call, nodes
from loopwright.ir.sizes import Condition
from loopwright.target import Target


class KernelTask(NamedTuple):
    """A group that is a kernel, with its program and the target that runs it."""

    group: FusionGroup
    definition: KernelProgram
    target: Target

    @property
    def result_types(self) -> Sequence[Type]:
        first = self.group.outputs[0]
        return first.params["call"].types if "call" in first.params else [type_of(first)]

    @property
    def checks(self) -> list[str]:
        """Describes the indices that it checks, by the inputs of the model that they come from."""
        found = []
        for node in (x for x in self.group.nodes if x.primitive in (GATHER, SCATTER)):
            indices = upstream(node.operands[1 + (node.primitive is SCATTER) :])
            names = [x.params["name"] for x in indices if x.primitive is INPUT]
            source = f" that come from {', '.join(names)}" if names else ""
            axis, whole = node.params["axis"], type_of(node.operands[0])
            found.append(f"the indices{source}, along axis {axis} of {whole}")
        return found


class ControlTask(NamedTuple):
    """A branch, a loop or the reading of a size. With no `target`, Python runs its regions."""

    group: FusionGroup
    regions: Sequence[ExecutionPlan]
    target: Target | None

    @property
    def call(self) -> Any:
        return self.group.outputs[0].params["call"]

    @property
    def result_types(self) -> Sequence[Type]:
        return self.call.types  # type: ignore[no-any-return]


NativeStep: TypeAlias = KernelTask | ControlTask


class ExecutionPlan(NamedTuple):
    """The steps of an optimized graph. A host step is a `ControlTask` with no regions."""

    optimized: Dataflow
    graph: Dataflow  # the same, with no checks of sizes and with outputs of its own
    steps: Sequence[KernelTask | ControlTask]
    updated: Mapping[str, str] = MappingProxyType({})  # inputs that an output overwrites, by name

    @staticmethod
    def of(graph: Dataflow, target: Target) -> ExecutionPlan:
        optimized = optimize(graph, target)
        bare = _with_own_outputs(without_checks(optimized))
        define = Definer()
        return ExecutionPlan(optimized, bare, [_step(x, target, define) for x in fuse(bare)])

    @property
    def requirements(self) -> Sequence[Condition]:
        return self.optimized.requirements

    @property
    def updated_nodes(self) -> dict[Node, Node]:
        inputs, outputs = self.graph.inputs, self.graph.outputs
        return {inputs[old]: storage(outputs[new]) for old, new in self.updated.items()}

    def tasks(self) -> Iterator[KernelTask]:
        """Yields the kernels, with those of its regions."""
        for step in self.steps:
            if isinstance(step, KernelTask):
                yield step
            else:
                yield from (x for region in step.regions for x in region.tasks())

    def tasks_for(self, target: Target) -> list[KernelTask]:
        return [x for x in self.tasks() if x.target == target]


def _step(group: FusionGroup, target: Target, define: Definer) -> KernelTask | ControlTask:
    if (first := group.outputs[0]).kind not in (Kind.HOST, Kind.CONTROL):
        return _task(group, target, define)
    if first.kind is Kind.HOST:
        return ControlTask(group, (), None)
    regions = [ExecutionPlan.of(x, target) for x in regions_of(first)]
    # A GPU's host code would have to wait for the value that decides, as Python does anyway.
    is_native = not target.gpu and all(x.target for region in regions for x in region.steps)
    return ControlTask(group, regions, target if is_native else None)


def _task(group: FusionGroup, target: Target, define: Definer) -> KernelTask:
    """Makes the task for a group. One that calls a C function goes to the CPU, even for a GPU."""
    definition = define(group, target)
    parts = (x for op in definition.program.operations for x in nodes(*op.expressions))
    if target.gpu and any(isinstance(x, Call) for x in parts):
        return _task(group, target.host, define)
    return KernelTask(group, definition, target)


def _with_own_outputs(graph: AnyGraph) -> AnyGraph:
    """Copies each output that would share memory with an input, a constant or another output."""
    outputs, taken = [], set[Node]()
    for node in graph.outputs.values():
        is_shared = storage(node) in taken or storage(node).kind is Kind.SOURCE
        outputs.append(Node.of(copy.primitive, [node], {}) if is_shared else node)
        taken.add(storage(node))
    return graph.with_outputs(outputs)
