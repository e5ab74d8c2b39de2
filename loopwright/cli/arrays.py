"""The arrays and shapes that a command line names."""

from __future__ import annotations

import io
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from loopwright import dtypes
from loopwright.errors import LoopwrightError
from loopwright.files import write_atomically

Arrays = dict[str, Any]


def shapes(words: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """From x=1,3,224,224 or x=1x3x224x224. A name may itself hold an equals sign."""
    found: dict[str, tuple[int, ...]] = {}
    for word in words:
        name, _, text = word.rpartition("=")
        extents = re.split(r"\s*[,x]\s*", text.strip("()[], ")) if text.strip("()[] ") else []
        if not name or not all(x.isascii() and x.isdigit() and len(x) < 19 for x in extents):
            raise LoopwrightError(f"expected a shape such as x=1,3,224,224, got {word!r}.")
        if found.setdefault(name, shape := tuple(map(int, extents))) != shape:
            raise LoopwrightError(f"{name} is given two shapes, {found[name]} and {shape}.")
    return found


def files(words: Sequence[str]) -> list[Path]:
    return [_source(word)[1] for word in words]


def _source(word: str) -> tuple[str | None, Path]:
    """A path may itself hold an equals sign, as in runs/lr=0.1/inputs.npz."""
    name, _, path = word.partition("=")
    return (name, Path(path)) if path and not os.path.lexists(word) else (None, Path(word))


def load(words: Sequence[str]) -> Arrays:
    """From x=FILE.npy, and from FILE.npz."""
    found: Arrays = {}
    for name, path in map(_source, words):
        if isinstance(content := _read(path), dict):
            found |= content
        elif name is None:
            raise LoopwrightError(f"say which input {path} is, as in --input x={path}.")
        else:
            found[name] = content
    return found


def _read(path: Path) -> Any:
    """An array, or a dict of them."""
    try:
        file = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise LoopwrightError(f"cannot read {path}: {error.strerror}.") from error
    damaged = LoopwrightError(f"{path} is not a .npy or .npz file of numbers, or is damaged.")
    try:
        content = np.load(file, allow_pickle=False)
        named = {"": content} if isinstance(content, np.ndarray) else dict(content)
    except Exception as error:  # NumPy passes on whatever zlib, zipfile and tokenize raise
        raise damaged from error
    if not all(isinstance(x, np.ndarray) and x.dtype.kind in "biufV" for x in named.values()):
        raise damaged
    return content if isinstance(content, np.ndarray) else named


def completed(given: Arrays, wanted: Mapping[str, Any]) -> Arrays:
    """`wanted` has the `shape` and `dtype` of each input. Those that are not given are made up."""
    if strays := [name for name in given if name not in wanted]:
        raise LoopwrightError(f"there is no input {strays[0]!r}. There is: {', '.join(wanted)}.")
    rng, values = np.random.default_rng(0), dict(given)
    for name, x in wanted.items():
        if getattr(x, "is_sequence", False):
            raise LoopwrightError(f"the input {name} is a {x}. Run this model from Python.")
        element = dtypes.parse(x.dtype)
        if name not in given:
            values[name] = _made_up(name, x, rng)
        elif element.name == "bfloat16" and given[name].dtype == "V2":  # as `np.save` leaves it
            values[name] = given[name].view(element.numpy)
    return values


def is_open(wanted: Any) -> bool:
    return wanted.shape is None or not all(isinstance(extent, int) for extent in wanted.shape)


def _made_up(name: str, wanted: Any, rng: np.random.Generator) -> Any:
    """Floats are random. Integers are ones, which suit both indices and masks."""
    if is_open(wanted):
        raise LoopwrightError(f"the input {name} has an open shape. Give --shape or --input.")
    shape, element = wanted.shape, dtypes.parse(wanted.dtype)
    try:
        made = rng.standard_normal(shape) if element.is_float else np.ones(shape)
        return made.astype(element.numpy)
    except MemoryError:
        raise LoopwrightError(f"no memory is left for the input {name}, of {shape}.") from None


def summary(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return repr(value)
    items = np.array2string(value.ravel(), 10**6, 4, threshold=8, edgeitems=3)
    return f"{value.dtype.name}{list(value.shape)} {items}"


def save(path: Path, named: Arrays) -> None:
    """`np.savez` would take some names for its own parameters."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, value in named.items():
            if not isinstance(value, np.ndarray):
                raise LoopwrightError(f"cannot save the output {name}, which is not an array.")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, value)
    write_atomically(path, content.getvalue(), 0o666)
