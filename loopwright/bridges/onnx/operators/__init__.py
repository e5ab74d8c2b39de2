"""The converters, by topic. Importing a module enters its converters in `OPERATORS`."""

from importlib import import_module
from pkgutil import iter_modules

from loopwright.bridges.onnx.operators.table import NEWEST_OPSET, OPERATORS, Converter

__all__ = ["NEWEST_OPSET", "OPERATORS", "Converter"]

for _topic in iter_modules(__path__):
    import_module(f"{__name__}.{_topic.name}")
