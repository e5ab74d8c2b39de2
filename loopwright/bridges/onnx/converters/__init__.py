"""The converters, by topic. Importing a module enters its converters in `CONVERTERS`."""

from importlib import import_module
from pkgutil import iter_modules

from loopwright.bridges.onnx.converters.registry import CONVERTERS, NEWEST_OPSET, Converter

__all__ = ["CONVERTERS", "NEWEST_OPSET", "Converter"]

for _topic in iter_modules(__path__):
    import_module(f"{__name__}.{_topic.name}")
