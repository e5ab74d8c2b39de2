"""Imports ONNX models. It needs the `onnx` extra, which loads only when a name here is used."""

# To support another operator, add a function to `converters/`, whose `__init__.py` shows how.
#
# A model passes through these modules, which `loading` drives:
#   sources        takes snapshots of its files
#   files          parses the protobuf message, whose weights `wire` leaves in those
#   reading        checks it, and makes a `program.Body` of operations, each with its converter
#   translation    makes a graph of it. `tracing` calls the converters, under `assumptions`
#   imported       holds that graph, and `running` serves the calls that the graph does not cover

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loopwright.bridges.onnx.backend import Backend
    from loopwright.bridges.onnx.files import Source
    from loopwright.graph import Graph
    from loopwright.graph.ir.node import Array

__all__ = ["Backend", "from_onnx", "weights"]


def from_onnx(
    path_or_model: Source,
    shapes: Mapping[str, int | Sequence[int | str | None]] | None = None,
    *,
    trainable: Iterable[str] = (),
) -> Graph:
    """Returns the graph of an ONNX model, given as a path, as bytes or as a `ModelProto`.

    The graph keeps the model's symbolic dimensions, so it compiles once for all sizes. `shapes`
    fixes some: it maps a dimension's name to an int, or an input's name to a tuple, in which None
    keeps an extent as it is.
    The weights named in `trainable` become extra inputs, so that they can have gradients.

    An initializer that the model lists as an input is a default. A dict of inputs may override it.
    """
    from loopwright.bridges.onnx.loading import import_model

    return import_model(path_or_model, shapes, trainable)


def weights(path_or_model: Source) -> dict[str, Array]:
    """Returns a copy of each floating-point array that a model holds, by name, except scalars."""
    from loopwright.bridges.onnx.loading import weights_of

    return weights_of(path_or_model)


def __getattr__(name: str) -> type[Backend]:
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from loopwright.bridges.onnx.loading import importer

    importer()  # which says what to install
    from loopwright.bridges.onnx.backend import Backend

    return Backend
