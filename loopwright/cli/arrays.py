"""Parses `--shape` and `--input`, generates missing inputs, and prints and saves outputs."""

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
Shapes = dict[str, int | tuple[int, ...]]


def shapes(words: Sequence[str]) -> Shapes:
    """Parses words such as x=1,3,224,224, x=1x3x224x224 or batch=8. A name may contain a "="."""
    found: Shapes = {}
    for word in words:
        name, _, text = word.rpartition("=")
        extents = re.split(r"\s*[,x]\s*", text.strip("()[], ")) if text.strip("()[] ") else []
        if not name or not all(x.isascii() and x.isdigit() and len(x) < 19 for x in extents):
            raise LoopwrightError(
                f"expected a shape such as x=1,3,224,224 or a size such as batch=8, got {word!r}."
            )
        shape = int(text) if text.isdigit() else tuple(map(int, extents))
        if found.setdefault(name, shape) != shape:
            raise LoopwrightError(f"{name} is given two shapes, {found[name]} and {shape}.")
    return found


def sized(wanted: Mapping[str, Any], given: Arrays, chosen: Shapes) -> dict[str, Any]:
    """Fills in the sizes in a library's parameters, from the arrays given and from `--shape`."""
    names = dict.fromkeys(n for x in wanted.values() for n in x.shape if isinstance(n, str))
    sizes = {key: n for key, n in chosen.items() if key in names and isinstance(n, int)}
    others = {key: np.atleast_1d(n).tolist() for key, n in chosen.items() if key not in sizes}
    if strays := [key for key in others if key not in wanted]:
        listed = ", ".join([*wanted, *names])
        raise LoopwrightError(f"there is no input or size {strays[0]!r}. There is: {listed}.")
    for key, shape in ({k: x.shape for k, x in given.items() if k in wanted} | others).items():
        pairs = list(zip(own := wanted[key].shape, shape, strict=False))
        sizes = {a: n for a, n in pairs if isinstance(a, str)} | sizes
        if key in others and [sizes.get(a, a) for a in own] != shape:
            problem = f"the input {key} has the shape {wanted[key].shape_text}"
            raise LoopwrightError(f"{problem}, so it cannot have {tuple(shape)}.")
    return {k: x._replace(shape=tuple(sizes.get(n, n) for n in x.shape)) for k, x in wanted.items()}


def files(words: Sequence[str]) -> list[Path]:
    return [_source(word)[1] for word in words]


def _source(word: str) -> tuple[str | None, Path]:
    """Splits [NAME=]PATH. A path may contain an equals sign, as in runs/lr=0.1/inputs.npz."""
    name, _, path = word.partition("=")
    return (name, Path(path)) if path and not os.path.lexists(word) else (None, Path(word))


def load(words: Sequence[str]) -> Arrays:
    """Loads the arrays that words such as x=FILE.npy and FILE.npz name."""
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
    """Returns the array in a .npy file, or a dict of those in a .npz file."""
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
    """Adds a generated array for each input not given. `wanted` has their `shape` and `dtype`."""
    if strays := [name for name in given if name not in wanted]:
        raise LoopwrightError(f"there is no input {strays[0]!r}. There is: {', '.join(wanted)}.")
    rng, values = np.random.default_rng(0), dict(given)
    for name, x in wanted.items():
        if getattr(x, "is_sequence", False):
            raise LoopwrightError(f"the input {name} is a {x}. Run this model from Python.")
        element = dtypes.parse(x.dtype)
        if name not in given:
            values[name] = _generated(name, x, rng)
        elif element.name == "bfloat16" and given[name].dtype == "V2":  # as `np.save` leaves it
            values[name] = given[name].view(element.numpy)
    return values


def _generated(name: str, wanted: Any, rng: np.random.Generator) -> Any:
    """Returns random floats, or ones for integers, since 1 suits both an index and a mask."""
    if wanted.shape is None or not all(isinstance(n, int) for n in wanted.shape):
        sizes = [str(n) for n in wanted.shape or () if n is not None and not isinstance(n, int)]
        example = f", as in --shape {sizes[0]}=8" if sizes else ""
        raise LoopwrightError(
            f"the input {name} has no fixed shape. Give --input, or else --shape{example}."
        )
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
    """Writes a .npz file. `np.savez` would mistake names such as `file` for its own parameters."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, value in named.items():
            if not isinstance(value, np.ndarray):
                raise LoopwrightError(f"cannot save the output {name}, which is not an array.")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, value)
    write_atomically(path, content.getvalue(), 0o666)
