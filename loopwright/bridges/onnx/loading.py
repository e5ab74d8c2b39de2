"""Implements `from_onnx`. A file that was imported before comes from the cache, without onnx."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from loopwright.bridges.onnx.imported import graph_of
from loopwright.bridges.onnx.program import Body
from loopwright.bridges.onnx.running import Declarations, Model
from loopwright.bridges.onnx.sources import ModelFiles
from loopwright.bridges.onnx.translation import Translation, translate
from loopwright.cache import disk_cached
from loopwright.errors import LoopwrightError
from loopwright.graph import Graph
from loopwright.graph.ir.node import Array
from loopwright.graph.ir.snapshots import Origin


def import_model(source: Any, shapes: Mapping[str, Any] | None, trainable: Iterable[str]) -> Graph:
    names = [trainable] if isinstance(trainable, str) else list(trainable)
    installation = _onnx_installation()
    if not isinstance(files := _files(source), ModelFiles):
        body, optional = importer().read(source, shapes, names, {})
        own = copy.deepcopy(source) if optional else None
        reread = partial(_body, own, copy.deepcopy(shapes), names)
        return graph_of(Model(body.inputs, body.outputs, optional, reread, body))
    read = cache(partial(_read, files, shapes, names, {}))

    def locations() -> list[str]:
        read()
        return list(files.data)

    def traced() -> tuple[Translation, Model]:
        body, optional = read()
        return translate(body, body.inputs), Model(body.inputs, body.outputs, optional)

    key = "onnx", installation, repr(shapes), names
    data = [files.external(x) for x in disk_cached((files.model.digest, key), locations)]
    origin = Origin([files.model, *data], key)
    translation, model = origin.cached("graph", traced)
    translation.graph.origin = origin
    reread = partial(_body, files, copy.deepcopy(shapes), names)
    return graph_of(replace(model, reread=reread), translation)


def weights_of(source: Any) -> dict[str, Array]:
    return importer().weights_of(_files(source))  # type: ignore[no-any-return]


def _files(source: Any) -> Any:
    is_file = isinstance(source, str | os.PathLike | bytes | bytearray | memoryview)
    return ModelFiles.of(source) if is_file else source


def importer() -> Any:
    """Returns the module that reads models, which needs onnx."""
    try:
        import_module("onnx")
    except ImportError as error:
        advice = "reading ONNX models needs the onnx extra: pip install 'loopwright[onnx]'."
        raise LoopwrightError(advice) from error
    return import_module("loopwright.bridges.onnx.importing")


def _read(*arguments: Any) -> tuple[Body, Declarations]:
    return importer().read(*arguments)  # type: ignore[no-any-return]


def _body(source: Any, shapes: Any, trainable: list[str], fed: Declarations) -> Body:
    return _read(source, shapes, trainable, fed)[0]


def _onnx_installation() -> object:
    """Returns what tells one installation of onnx from another, without importing it."""
    if (spec := find_spec("onnx")) is None or spec.origin is None:
        return importer().__name__
    return spec.origin, Path(spec.origin).stat().st_mtime_ns
