"""Implements `onnx.backend`, the standard interface through which tools run ONNX models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, defs, helper
from onnx.backend import base

from loopwright.bridges.onnx.loading import import_model
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.inputs import Inputs, in_order
from loopwright.graph.ir.node import Array
from loopwright.graph.runtime.executable import Executable
from loopwright.runtime import cuda

_TARGETS = {"CPU": "llvm", "CUDA": "cuda"}


class Prepared(base.BackendRep):
    """A compiled model, as `Backend.prepare` returns it."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self._outputs = base.namedtupledict("Outputs", list(executable.outputs))

    def run(self, inputs: Inputs | Array, **kwargs: Any) -> tuple[Any, ...]:
        """Returns the outputs as a named tuple. `inputs` is a list, a dict, or the only array."""
        given = [inputs] if isinstance(inputs, np.ndarray | np.generic) else inputs
        return self._outputs(*self.executable.run(given))


class Backend(base.Backend):
    """ONNX's standard interface to a runtime, for `onnx.backend.test` and other tools.

    Its options are `shapes`, as in `from_onnx`, and `log`, `threads` and `exact`, as in
    `Graph.compile`. It ignores any others. `run_model(model, inputs)` compiles and runs once.
    """

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether `device` is "CPU", or is "CUDA" or "CUDA:0" on a machine with a GPU."""
        kind, _, index = device.partition(":")
        return kind in _TARGETS and index in ("", "0") and (kind == "CPU" or cuda().exist)

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the model can be imported and the device is present. It compiles nothing."""
        try:
            import_model(model, kwargs.get("shapes"), trainable=())
        except LoopwrightError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        """Compiles the model. The result's `run(inputs)` returns the outputs as a named tuple."""
        if not cls.supports_device(device):
            here = ", ".join(filter(cls.supports_device, _TARGETS))
            raise LoopwrightError(f"the device {device!r} is not available. Use one of: {here}.")
        # ONNX's test runner passes its tolerances here too.
        options = {name: kwargs[name] for name in ("log", "threads", "exact") if name in kwargs}
        graph = import_model(model, kwargs.get("shapes"), trainable=())
        return Prepared(graph.compile(_TARGETS[device.partition(":")[0]], **options))

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Inputs,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, at the opset `opset_version` or else at the newest."""
        names = list(filter(None, node.input))
        given = dict(zip(names, in_order(inputs, names), strict=True))
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        graph = helper.make_graph([node], "node", [_described(*x) for x in given.items()], outputs)
        opset = helper.make_opsetid("", kwargs.get("opset_version", defs.onnx_opset_version()))
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.run_model(model, given, device, **kwargs)


def _described(name: str, value: Any) -> ValueInfoProto:
    is_sequence = isinstance(value, list) and len(value) > 0
    array = np.asarray(value[0] if is_sequence else value)
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    if is_sequence:
        return helper.make_tensor_sequence_value_info(name, element, None)
    return helper.make_tensor_value_info(name, element, array.shape)
