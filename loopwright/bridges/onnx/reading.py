"""Turns a model's protobuf messages into a `Body`: checked, sorted, and with constants folded.

The result refers to no message, since any one of them would keep the whole file in memory.
"""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from loopwright.bridges.onnx import schemas, signatures
from loopwright.bridges.onnx.converters import CONVERTERS, NEWEST_OPSET, Converter
from loopwright.bridges.onnx.files import numpy_type, to_array
from loopwright.bridges.onnx.ordering import FunctionKey, callee, check_calls, label, sorted_nodes
from loopwright.bridges.onnx.program import Body, NotStatic, Operation, TypedFunction, ValueInfo
from loopwright.bridges.onnx.schemas import Schema
from loopwright.bridges.onnx.sources import ModelFiles
from loopwright.bridges.onnx.tracing import Tracer
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Node, as_list

Names = ChainMap[str, Any]
"""The names in scope, innermost first. Each maps to its constant value, or to `_VARIES`."""

_VARIES = object()


def read_model(model: ModelProto, origin: ModelFiles | None, fed: Sequence[ValueInfo] = ()) -> Body:
    """Reads the main graph. The values in `fed` become extra inputs, in place of constants."""
    functions = {(x.domain, x.name, x.overload): x for x in model.functions}
    reader = _Reader(_opsets(model.opset_import), origin, functions)
    try:
        check_calls(model.graph.node, functions)
        body = reader.graph(model.graph, ChainMap(), fed)
    except RecursionError:
        raise LoopwrightError("the model's functions and subgraphs nest too deeply.") from None
    reader.raise_unsupported()
    return body


def inputs_with_defaults(model: ModelProto) -> dict[str, ValueInfo]:
    """Returns the inputs that have an initializer. Before IR version 4, those are constants."""
    graph = model.graph
    held = {x.name for x in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
    return {x.name: _value_info(x) for x in graph.input if x.name in held and model.ir_version >= 4}


class _Unsupported(Exception):
    """An operator has neither a converter nor a function. The message is its name."""


@dataclass(frozen=True)
class _Reader:
    """Reads graphs and functions. It collects unsupported operators, to report them together."""

    opsets: Mapping[str, int]
    origin: ModelFiles | None = None
    functions: Mapping[FunctionKey, FunctionProto] = field(default_factory=dict)
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the calling node
    unsupported: set[str] = field(default_factory=set)

    def raise_unsupported(self) -> None:
        if self.unsupported:
            raise LoopwrightError(
                f"the model has unsupported operators: {', '.join(sorted(self.unsupported))}.\n"
                "  Export it again with only those in the manual's table of ONNX operators."
            )

    def graph(
        self, graph: GraphProto, outer: Names, fed: Sequence[ValueInfo] | None = None
    ) -> Body:
        """Reads a graph that can see the names in `outer`. For a subgraph, `fed` is None."""
        weights = {x.name: to_array(x, self.origin) for x in graph.initializer}
        weights |= {x.values.name: to_array(x, self.origin) for x in graph.sparse_initializer}
        inputs = [_value_info(x) for x in graph.input if fed is None or x.name not in weights]
        if len({x.name for x in inputs}) < len(inputs):
            raise LoopwrightError(f"two inputs of the graph {graph.name!r} have the same name.")
        inputs += fed or ()
        names = outer.new_child({**weights, **{x.name: _VARIES for x in inputs}})
        nodes = [
            _without_outputs(node, {x.name for x in fed}) if fed else node for node in graph.node
        ]
        return self._body(nodes, inputs, list(map(_value_info, graph.output)), names)

    def function(
        self,
        function: FunctionProto,
        operands: Sequence[Any],
        attributes: Mapping[str, AttributeProto],
    ) -> Body:
        """Reads a function for one call. Operands are constants, `_VARIES`, or None if omitted."""
        if len(operands) > len(function.input):
            raise LoopwrightError(f"it has {len(operands)} inputs, not {len(function.input)}.")
        inner = replace(
            self,
            opsets={**self.opsets, **_opsets(function.opset_import)},
            arguments={**{x.name: x for x in function.attribute_proto}, **attributes},
        )
        names = dict.fromkeys(function.input) | dict(zip(function.input, operands, strict=False))
        inputs = list(map(ValueInfo, function.input[: len(operands)]))
        outputs = list(map(ValueInfo, function.output))
        return inner._body(function.node, inputs, outputs, ChainMap(names))

    def _body(
        self,
        nodes: Sequence[NodeProto],
        inputs: Sequence[ValueInfo],
        outputs: Sequence[ValueInfo],
        names: Names,
    ) -> Body:
        operations = []
        for node in sorted_nodes(nodes, names.maps[0]):
            operation = None
            try:
                operation = self._operation(node, names)
            except _Unsupported as operator:
                self.unsupported.add(str(operator))
            except LoopwrightError as error:
                raise LoopwrightError(f"{label(node)}: {error}") from error
            if operation is None or self.unsupported or not _fold(operation, names):
                names.update(dict.fromkeys(filter(None, node.output), _VARIES))
                operations += [operation] if operation else []
        if missing := [x.name for x in outputs if x.name not in names]:
            raise LoopwrightError(f"nothing in the model computes the output {missing[0]!r}.")
        needed, kept = dict.fromkeys(x.name for x in outputs), []
        for operation in reversed(operations):
            if any(name in needed for name in operation.outputs):
                needed.update(dict.fromkeys(operation.reads))
                kept.append(operation)
        constants = {name: names[name] for name in needed if names[name] is not _VARIES}
        captures = [name for name in needed if name not in constants and name not in names.maps[0]]
        return Body(tuple(inputs), tuple(outputs), constants, tuple(kept[::-1]), tuple(captures))

    def _operation(self, node: NodeProto, names: Names) -> Operation:
        if missing := [name for name in node.input if name and name not in names]:
            raise LoopwrightError(f"nothing in the model computes its input {missing[0]!r}.")
        inputs, outputs = _trimmed(node.input), _trimmed(node.output)
        signature = label(node), inputs, outputs
        operands = [names[name] if name else None for name in inputs]
        given = self._attributes(node)
        if (local := self.functions.get(callee(node))) is not None:
            formals = {*local.attribute, *(x.name for x in local.attribute_proto)}
            if unknown := given.keys() - formals:
                raise LoopwrightError(f"its function has no attribute {min(unknown)!r}.")
            return Operation(*signature, self.function(local, operands, given), {})
        if (own := self._runtime_converter(node)) is not None:
            signatures.check_node(own, inputs, given)
            values = {k: self._value(x) for k, x in given.items()}
            return Operation(*signature, own, own.keywords(values, 1, len(outputs)))
        bodies = {k: self.graph(x.g, names) for k, x in given.items() if x.type == x.GRAPH}
        schema, opset = self._schema(node)
        schemas.check_counts(node, schema)
        schemas.check_attributes(given, schema)
        check = schemas.operand_check(schema)
        if (converter := _converter(schema)) is None:
            function = self._definition(node, schema, opset, operands, given)
            return Operation(*signature, function, {}, check)
        usual = {k: x for k, x in schemas.defaults(schema).items() if k in converter.parameters}
        values = {k: bodies.get(k) or self._value(x) for k, x in {**usual, **given}.items()}
        attributes = converter.keywords(values, schema.since_version, len(outputs))
        return Operation(*signature, converter, attributes, check)

    def _attributes(self, node: NodeProto) -> dict[str, AttributeProto]:
        """Returns the attributes by name, with references to the caller's attributes resolved."""
        if len({x.name for x in node.attribute}) < len(node.attribute):
            raise LoopwrightError("two of its attributes have the same name.")
        return {
            x.name: self.arguments[x.ref_attr_name] if x.ref_attr_name else x
            for x in node.attribute
            if not x.ref_attr_name or x.ref_attr_name in self.arguments
        }

    def _value(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if attribute.type in (attribute.TENSOR, attribute.SPARSE_TENSOR):
            return to_array(value, self.origin)
        if attribute.type == attribute.STRINGS:
            return [x.decode(errors="replace") for x in value]
        if attribute.type == attribute.TYPE_PROTO:
            return _value_info(onnx.ValueInfoProto(type=value))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _runtime_converter(self, node: NodeProto) -> Converter | None:
        """Returns the converter if the operator is ONNX Runtime's. Those have one version."""
        domain = _domain(node.domain)
        converter = CONVERTERS.get(f"{domain}.{node.op_type}" if domain else node.op_type)
        if converter is None or converter.is_standard:
            return None
        if domain and (opset := self.opsets.get(domain, 1)) != 1:
            raise _Unsupported(f"{converter.name} (at opset {opset})")
        return converter

    def _schema(self, node: NodeProto) -> tuple[Schema, int]:
        domain = _domain(node.domain)
        if (opset := self.opsets.get(domain)) is None and not domain:
            raise LoopwrightError("the model does not say which opset of ONNX it uses.")
        if opset is None or (schema := schemas.find_schema(node.op_type, opset, domain)) is None:
            is_early = not domain and node.op_type in CONVERTERS
            name = f"{domain}.{node.op_type}" if domain else str(node.op_type)
            raise _Unsupported(f"{name} (at opset {opset})" if is_early else name)
        return schema, opset

    def _definition(
        self,
        node: NodeProto,
        schema: Schema,
        opset: int,
        operands: Sequence[Any],
        given: Mapping[str, AttributeProto],
    ) -> Body | TypedFunction:
        """Reads the function by which ONNX defines an operator that has no converter."""
        plain, typed = (
            max((n for n in versions if n <= opset), default=min(versions, default=None))
            for versions in (
                schema.function_opset_versions,
                schema.context_dependent_function_opset_versions,
            )
        )
        if plain is not None:
            function = FunctionProto.FromString(schema.get_function_with_opset_version(plain))
            return self.function(function, operands, {**schemas.defaults(schema), **given})
        if typed is None:
            name = f"{schema.domain}.{schema.name}".lstrip(".")
            is_other_version = name in CONVERTERS
            raise _Unsupported(name + f" (version {schema.since_version})" * is_other_version)
        call = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        for name, attribute in given.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        key = schema.name, schema.since_version, schema.domain
        return TypedFunction(_Expander(key, typed, call, _Reader(self.opsets)))


@dataclass(frozen=True)
class _Expander:
    """Reads a function that ONNX can only generate once the operands' types are known."""

    operator: tuple[str, int, str]  # its name, version and domain
    version: int
    call: NodeProto
    reader: _Reader
    bodies: dict[tuple[Any, ...], Body] = field(default_factory=dict)  # the last one, by types

    def __call__(self, operands: Sequence[Any]) -> Body:
        def described(x: Any) -> tuple[int, tuple[int | str, ...]]:
            shape = tuple(n if isinstance(n, int) else str(n) for n in x.shape)
            return helper.np_dtype_to_tensor_dtype(x.dtype), shape

        types = tuple(None if x is None else described(x) for x in operands)
        if (body := self.bodies.get(types)) is None:
            self.bodies.clear()
            body = self.bodies[types] = self._expanded(types)
        return body

    def _expanded(self, types: tuple[Any, ...]) -> Body:
        schema: Schema = schemas.find_schema(*self.operator)
        call = self.call
        messages = [helper.make_tensor_type_proto(*x) if x else onnx.TypeProto() for x in types]
        messages += [onnx.TypeProto()] * (len(call.input) - len(types))
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                self.version, call.SerializeToString(), [x.SerializeToString() for x in messages]
            )
        except (RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise LoopwrightError(f"ONNX cannot expand it: {error}") from error
        if not (function := FunctionProto.FromString(text)).node:
            raise LoopwrightError("ONNX does not define it for these attributes and operands.")
        attributes = {**schemas.defaults(schema), **{x.name: x for x in call.attribute}}
        wanted = [n < len(call.output) and call.output[n] for n in range(len(function.output))]
        function.output[:] = [
            name if is_wanted else function.input[0]  # the body need not compute what is not wanted
            for name, is_wanted in zip(function.output, wanted, strict=True)
        ]
        body = self.reader.function(function, [x and _VARIES for x in types], attributes)
        self.reader.raise_unsupported()
        return body


def _converter(schema: Schema) -> Converter | None:
    """Returns the converter for this version of an operator, unless it is too old or too new."""
    converter = None if schema.domain else CONVERTERS.get(schema.name)
    if converter is None or schema.since_version < converter.since:
        return None
    is_new = schema.since_version > NEWEST_OPSET
    return None if is_new and not schemas.differs_only_in_types(schema, NEWEST_OPSET) else converter


def _fold(operation: Operation, names: Names) -> bool:
    """Evaluates an operation into `names` if it reads only constants. Returns whether it did."""
    scope = {name: names[name] for name in operation.reads}
    if any(x is _VARIES for x in scope.values()):
        return False
    with suppress(NotStatic):
        Tracer().step(operation, scope)
        made = {name: scope[name] for name in operation.outputs if name}
        if not any(isinstance(x, Node) for value in made.values() for x in as_list(value)):
            names.update(made)  # random numbers and loops give nodes
            return True
    return False


def _without_outputs(node: NodeProto, names: Collection[str]) -> NodeProto:
    """Returns the node with any outputs in `names` renamed, so that nothing reads them."""
    if not any(name in names for name in node.output):
        return node
    renamed = copy.deepcopy(node)
    renamed.output[:] = [f"{name} (replaced)" if name in names else name for name in node.output]
    return renamed


def _trimmed(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(names[: max((n + 1 for n, name in enumerate(names) if name), default=0)])


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Returns the opset version of each domain. If a domain is listed twice, the higher counts."""
    opsets = {_domain(x.domain): x.version for x in sorted(imports, key=lambda x: x.version)}
    if opsets.get("", 1) > (newest := onnx.defs.onnx_opset_version()):
        raise LoopwrightError(
            f"the model uses opset {opsets['']}, and onnx {onnx.__version__} describes those up to "
            f"{newest}. Upgrade onnx, or export the model for an older opset."
        )
    return opsets


def _value_info(value: onnx.ValueInfoProto) -> ValueInfo:
    kind = value.type
    if is_optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if is_sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    if kind.WhichOneof("value") not in (None, "tensor_type"):
        raise LoopwrightError(
            f"{value.name!r} has the unsupported type {kind.WhichOneof('value')}: a value must be "
            "a tensor or a sequence of tensors."
        )
    tensor = kind.tensor_type
    dtype = numpy_type(tensor.elem_type) if tensor.elem_type else None
    extents = tuple(
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None
        for x in tensor.shape.dim
    )
    shape = extents if tensor.HasField("shape") else None
    return ValueInfo(value.name, dtype, shape, is_sequence, is_optional)
