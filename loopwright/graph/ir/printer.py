"""Prints a graph as text, one node to a line, with constants written where they are used."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.node import CONSTANT, Kind, Node, type_of


def show(graph: Dataflow) -> str:
    names = {node: _identifier(name) for name, node in graph.inputs.items()}
    inputs = ", ".join(f"{name}: {type_of(node)}" for node, name in names.items())
    lines = [f"graph {_identifier(graph.name)}({inputs}):"]
    for n, node in enumerate(x for x in graph.nodes if x.kind is not Kind.SOURCE):
        arguments = [*(_operand(x, names) for x in node.operands), *params_of(node)]
        names[node] = f"%{n}"
        lines.append(f"    %{n}: {type_of(node)} = {node.primitive}({', '.join(arguments)})")
    outputs = (f"{_identifier(key)}={_operand(x, names)}" for key, x in graph.outputs.items())
    return "\n".join([*lines, f"    return {', '.join(outputs)}"])


def params_of(node: Node) -> list[str]:
    """Formats a node's parameters, leaving out those that its type already shows."""
    hidden = ("shape", "dtype")
    return [f"{key}={_text(x)}" for key, x in node.params.items() if key not in hidden]


def constant_text(node: Node) -> str:
    return str(node.params["array"]) if not node.ndim else f"constant {type_of(node)}"


def _operand(node: Node, names: Mapping[Node, str]) -> str:
    return constant_text(node) if node.primitive is CONSTANT else names[node]


def _text(value: Any) -> str:
    match value:
        case tuple() if type(value) is tuple:
            return f"({', '.join(map(_text, value))})"
    return str(value)


def _identifier(name: str) -> str:
    return name if name.isidentifier() else repr(name)
