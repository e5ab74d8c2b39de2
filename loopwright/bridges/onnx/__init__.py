"""Imports ONNX models. It needs the `onnx` extra, which loads only when a name here is used."""

# files      bytes and folders to messages and arrays
# reading    messages to a checked `Body` of steps, each with its converter from `operators`
# tracing    steps to graph nodes, as far as their shapes are known
# running    the rest: stretches that are traced on first use, and host steps between them
# defaults   variants of a model, for runs that feed what it has an initializer for

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from loopwright.errors import LoopwrightError

if TYPE_CHECKING:
    from loopwright.bridges.onnx.backend import Backend
    from loopwright.bridges.onnx.files import Source
    from loopwright.graph import Graph

__all__ = ["Backend", "from_onnx", "weights"]


def from_onnx(
    path_or_model: Source,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    trainable: Iterable[str] = (),
) -> Graph:
    """The graph of an ONNX model, given as a path, as bytes or as a `ModelProto`.

    `shapes` maps input names to tuples. If a shape stays open, or the model has control flow, the
    graph compiles to an executable that specialises on the inputs it meets. The weights named in
    `trainable` become further inputs, so that the graph can be differentiated by them.

    An initializer that the model lists as an input is a default. A dict of inputs may override it.
    """
    graph: Graph = _module("importing").import_model(path_or_model, shapes, trainable)
    return graph


def weights(path_or_model: Source) -> dict[str, Any]:
    """The arrays of floats that a model holds, by name."""
    found: dict[str, Any] = _module("importing").weights_of(path_or_model)
    return found


def __getattr__(name: str) -> Any:
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _module("backend").Backend


def _module(name: str) -> ModuleType:
    try:
        import_module("onnx")
    except ImportError as error:
        raise LoopwrightError(
            "reading ONNX models needs the onnx extra: pip install 'loopwright[onnx]'."
        ) from error
    return import_module(f"{__name__}.{name}")
