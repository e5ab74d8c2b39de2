"""A tensor program, its JSON form, and the workload key that identifies it in tuning logs."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from loopwright import dtypes
from loopwright.dtypes import INDEX, DType
from loopwright.errors import LoopwrightError
from loopwright.ir import expr
from loopwright.ir.dag import postorder
from loopwright.ir.expr import Expr, Op, Var
from loopwright.ir.small_sums import SmallSums
from loopwright.ir.tensor import (
    Compute,
    Constant,
    Extern,
    Loops,
    Operation,
    Placeholder,
    Scan,
    Scatter,
    Tensor,
    operations,
)
from loopwright.ir.verify import is_c_name, is_well_typed

FORMAT_VERSION = 1

Argument = Tensor | Var

# The file format spells out each kind and its fields, so that renaming a class cannot change it.
_KINDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "const": (expr.Const, ("type", "value")),
    "var": (expr.Var, ("type", "name")),
    "axis": (expr.Axis, ("type", "name", "begin", "extent", "reduces")),
    "cast": (expr.Cast, ("type", "value")),
    "bitcast": (expr.Bitcast, ("type", "value")),
    "call": (expr.Call, ("type", "function", "library", "operands")),
    "apply": (expr.Apply, ("op", "operands")),
    "select": (expr.Select, ("condition", "then", "otherwise")),
    "load": (expr.Load, ("source", "indices")),
    "combiner": (expr.Combiner, ("name", "left", "right", "results", "identity")),
    "reduce": (expr.Reduce, ("combiner", "axes", "begins", "extents", "values", "index")),
    "placeholder": (Placeholder, ("name", "type", "extents")),
    "constant": (Constant, ("name", "array")),
    "small_sums": (SmallSums, ("name", "array", "dimension", "run")),
    "compute": (Compute, ("name", "axis", "body")),
    "scatter": (Scatter, ("name", "axis", "body", "starts", "old", "new", "combined")),
    "scan": (Scan, ("name", "axis", "body", "starts", "states", "updates")),
    "extern": (Extern, ("name", "type", "extents", "function", "library", "inputs", "arguments")),
    "tensor": (Tensor, ("op", "value_index")),
}
_KIND_OF = {cls: kind for kind, (cls, _) in _KINDS.items()}


@dataclass(frozen=True, eq=False)
class Program:
    """A kernel's argument list, and through it every operation that the outputs need."""

    args: tuple[Argument, ...]
    """The tensors and scalars, in the order of a call."""

    def __init__(self, args: Sequence[Argument]) -> None:
        if not isinstance(args, list | tuple) or not all(isinstance(x, Argument) for x in args):
            raise LoopwrightError(f"expected a list of tensors such as [A, B, C], got {args!r}.")
        seen: set[Argument] = set()
        for arg in args:
            if isinstance(arg, expr.Axis):
                raise LoopwrightError(f"{arg.name} is an axis, so a call cannot give its value.")
            if arg in seen:
                raise LoopwrightError(f"{arg.name} is in the argument list twice.")
            if isinstance(arg, Tensor) and isinstance(arg.op, Constant):
                raise LoopwrightError(
                    f"{arg.name} is a constant, so it is built into the kernel. "
                    "Leave it out of the argument list."
                )
            seen.add(arg)
        object.__setattr__(self, "args", tuple(args))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The arguments that are not scalars."""
        return tuple(arg for arg in self.args if isinstance(arg, Tensor))

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The tensors among the arguments that the kernel writes."""
        return tuple(tensor for tensor in self.tensors if not isinstance(tensor.op, Placeholder))

    @cached_property
    def operations(self) -> Sequence[Operation]:
        """Every operation that the outputs need, producers first."""
        return operations(tensor.op for tensor in self.outputs)

    @cached_property
    def key(self) -> str:
        """The workload key: a hash of the program, without names or the values of constants."""
        return hashlib.sha256(json.dumps(self._encode(False, False)).encode()).hexdigest()[:32]

    @cached_property
    def sizes(self) -> tuple[Var, ...]:
        """The symbolic sizes, and the scalar arguments that shapes or ranges depend on."""
        computed = (op for op in self.operations if isinstance(op, Loops))
        extents = [n for tensor in self.tensors for n in tensor.extents]
        extents += (x.extent for op in computed for x in (*op.axis, *op.reduce_axis))
        extents += (n for op in self.operations if isinstance(op, Extern) for n in op.extents)
        found = (var for n in extents for var in expr.sorted_variables(n))
        return tuple(var for var in dict.fromkeys(found) if not isinstance(var, expr.Axis))

    def to_json(self, data: bool = True) -> str:
        """Returns the program as versioned JSON. Without `data`, constants read back as zeros."""
        return json.dumps(self._encode(True, data))

    def _encode(self, names: bool, data: bool) -> dict[str, Any]:
        positions: dict[object, int] = {}
        rows: list[dict[str, Any]] = []
        for node in postorder(self.args, _parts):
            row: dict[str, Any] = {"kind": _KIND_OF[type(node)]}
            for name, value in _fields(node):
                if names or name != "name":
                    row[name] = _encode_field(value, positions, data)
            positions[node] = len(rows)
            rows.append(row)
        return {"version": FORMAT_VERSION, "nodes": rows, "args": [positions[x] for x in self.args]}

    @staticmethod
    def from_json(text: str) -> Program:
        """Reads what `to_json` wrote, in this release or an earlier one."""
        try:
            document = json.loads(text.lstrip("\ufeff"))
            if document["version"] != FORMAT_VERSION:
                raise LoopwrightError(
                    f"this program has format version {document['version']!r}, and this release "
                    f"of Loopwright reads version {FORMAT_VERSION}."
                )
            built: dict[int, Any] = {}
            for position, row in enumerate(document["nodes"]):
                built[position] = _decode_node(row, built)
            return Program([built[position] for position in document["args"]])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise LoopwrightError(f"this is not a valid program in JSON form: {error!r}") from error


def _fields(node: object) -> Iterator[tuple[str, Any]]:
    return ((name, getattr(node, name)) for name in _KINDS[_KIND_OF[type(node)]][1])


def _parts(node: Any) -> Iterator[Any]:
    for _, value in _fields(node):
        items = value if isinstance(value, tuple) else (value,)
        yield from (x for x in items if type(x) in _KIND_OF)


def _encode_field(value: Any, positions: dict[object, int], with_data: bool) -> Any:
    match value:
        case tuple():
            return [positions[item] for item in value]
        case DType():
            return {"dtype": value.name}
        case Op():
            return {"op": value.value}
        case float():
            return {"float": repr(value)}  # JSON has no infinity and no NaN
        case np.ndarray():
            little = value.astype(value.dtype.newbyteorder("<"), copy=False)
            data = base64.b64encode(little.tobytes()).decode() if with_data else ""
            return {"array": value.dtype.name, "shape": value.shape, "data": data}
    return {"node": positions[value]} if type(value) in _KIND_OF else value


def _decode_field(value: Any, built: dict[int, Any]) -> Any:
    match value:
        case list():
            return tuple(built[position] for position in value)
        case {"node": position}:
            return built[position]
        case {"dtype": name}:
            return INDEX if name == INDEX.name else dtypes.parse(name)
        case {"op": symbol}:
            return Op(symbol)
        case {"float": text}:
            return float(text)
        case {"array": name, "shape": shape, "data": data}:
            dtype = dtypes.parse(name).numpy.newbyteorder("<")
            if not data:
                return np.zeros(shape, dtype)
            return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
    return value


def _decode_node(row: dict[str, Any], built: dict[int, Any]) -> object:
    cls, names = _KINDS[row["kind"]]
    fields = [_decode_field(row[name], built) for name in names]
    node = fields[0].output(fields[1]) if cls is Tensor else cls(*fields)
    if isinstance(node, Expr) and not is_well_typed(node):
        raise ValueError(f"the operands of node {len(built)} have the wrong types")
    if isinstance(node, Extern) and not _is_valid_call(node):
        raise ValueError(f"node {len(built)} is not a valid call of a C function")
    return node


def _is_valid_call(op: Extern) -> bool:
    are_scalars = all(isinstance(x, Expr) and not (x.reads or x.type.is_half) for x in op.arguments)
    are_tensors = all(isinstance(x, Tensor) for x in op.inputs)
    return are_scalars and are_tensors and is_c_name(op.function) and isinstance(op.library, str)
