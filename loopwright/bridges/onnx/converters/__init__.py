"""The ONNX converters: one function for each operator, which builds its graph nodes.

To add an operator, write a function like this one in the module for its topic. Every module here is
imported, so a new one needs no listing. `registry.py` says what the parameters can be.

    @converts("Softsign")
    def softsign(x: Tensor) -> Tensor:
        return x / (1 + G.abs(x))

Then give it a recipe in `tests/bridges/onnx_differential/operators/`, which compares it with ONNX
Runtime, and update the manual's table with `python -m tools.onnx_node_tests`. One of ONNX
Runtime's own operators gets a case in `tests/bridges/onnx/test_runtime_operators.py` instead.
"""

from importlib import import_module
from pkgutil import iter_modules

from loopwright.bridges.onnx.converters.registry import CONVERTERS, NEWEST_OPSET, Converter

__all__ = ["CONVERTERS", "NEWEST_OPSET", "Converter"]

for _topic in iter_modules(__path__):
    import_module(f"{__name__}.{_topic.name}")
