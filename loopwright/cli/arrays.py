"""The arrays and shapes that a command line names."""

from __future__ import annotations

import io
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
    found = {}
    for word in words:
        name, _, text = word.rpartition("=")
        extents = re.split(r"\s*[,x]\s*", text.strip("()[], ")) if text.strip("()[] ") else []
        if not name or not all(x.isascii() and x.isdigit() and len(x) < 19 for x in extents):
            raise LoopwrightError(f"expected a shape such as x=1,3,224,224, got {word!r}.")
        found[name] = tuple(map(int, extents))
    return found


def files(words: Sequence[str]) -> list[Path]:
    return [Path(word.partition("=")[2] or word) for word in words]


def load(words: Sequence[str]) -> Arrays:
    """From x=FILE.npy, and from FILE.npz."""
    found: Arrays = {}
    for word, path in zip(words, files(words), strict=True):
        try:
            content = np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
            is_one = isinstance(content, np.ndarray)
            found |= {word.partition("=")[0]: content} if is_one else dict(content)
        except OSError as error:
            raise LoopwrightError(f"cannot read {path}: {error.strerror}.") from error
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise LoopwrightError(f"{path} is not a .npy or .npz file of numbers.") from error
        if is_one and "=" not in word:
            raise LoopwrightError(f"say which input {path} is, as in --input x={path}.")
    return found


def completed(given: Arrays, wanted: Mapping[str, tuple[Any, Any]]) -> Arrays:
    """Floats are made up at random. Integers are ones, which suit both indices and masks."""
    if strays := [name for name in given if name not in wanted]:
        raise LoopwrightError(f"there is no input {strays[0]!r}. There is: {', '.join(wanted)}.")
    rng, values = np.random.default_rng(0), dict(given)
    for name, (shape, dtype) in wanted.items():
        if name in given:
            continue
        if shape is None or not all(isinstance(extent, int) for extent in shape):
            raise LoopwrightError(f"the input {name} has an open shape. Give --shape or --input.")
        element = dtypes.parse(dtype)
        made = rng.standard_normal(shape) if element.is_float else np.ones(shape)
        values[name] = made.astype(element.numpy)
    return values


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
