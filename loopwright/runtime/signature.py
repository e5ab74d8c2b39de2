"""Describes a kernel's arguments and status codes, and the manifest that records them in a file."""

from __future__ import annotations

import json
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from loopwright.errors import LoopwrightError

FORMAT_VERSION = 3
"""Covers the manifest, the library's table and the table that `entry` hands to native code."""

_OLDEST_VERSION = 2  # it lacks only the last fields, and is still written if they are not needed

MANIFEST_MARK = b'{"format": "loopwright library"'


class Status(IntEnum):
    """What a kernel returns. The values are part of the C ABI."""

    OK = 0
    OUT_OF_MEMORY = 1
    INDEX_OUT_OF_RANGE = 2
    BAD_SIZE = 3
    NO_DRIVER = 4
    TOO_MANY_BLOCKS = 5
    UNSUPPORTED_CPU = 6
    MISSING_FUNCTION = 7
    DRIVER_ERROR = 1000  # and above: the CUDA driver's own code is added to it


class Param(NamedTuple):
    """One parameter: an array or, if `shape` is None, a scalar. A symbolic extent is a string."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None
    is_output: bool
    is_updated: bool = False  # whether it is an output that starts with the value of an input

    @property
    def is_optional(self) -> bool:
        """Whether a call may leave it out, to have it allocated and returned."""
        return self.is_output and not self.is_updated

    @property
    def shape_text(self) -> str:
        extents = self.shape or ()
        return f"({', '.join(map(str, extents))}{',' * (len(extents) == 1)})"


class Size(NamedTuple):
    """A symbolic size, which a call takes from one dimension of one argument."""

    name: str
    param: int
    dimension: int


class Signature(NamedTuple):
    """What a call must pass to one function. Its `sizes` follow from the arrays."""

    name: str
    params: tuple[Param, ...]
    sizes: tuple[Size, ...]
    checks: tuple[str, ...]  # what is checked at run time, for the message when that fails
    device: str = "cpu"  # or "cuda"
    conditions: tuple[str, ...] = ()  # what a model's sizes must satisfy, for the same purpose
    # For each output whose shape depends on data, a position and the dtype. The function allocates
    # the array, and writes its address to the parameter there and its shape to the next one.
    allocated: tuple[tuple[int, str], ...] = ()

    @property
    def is_for_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def input_count(self) -> int:
        """How many arguments a call has if it leaves out the outputs."""
        return sum(not param.is_optional for param in self.params)

    @property
    def results(self) -> list[int]:
        """The position of each output, without the parameters that hold `allocated` shapes."""
        shapes = {position + 1 for position, _ in self.allocated}
        return [n for n, param in enumerate(self.params) if param.is_output and n not in shapes]


def manifest(signatures: Sequence[Signature]) -> str:
    """Returns the JSON text in which a library describes its functions."""
    functions, version = list[Any](signatures), FORMAT_VERSION
    if not any(
        x.conditions or x.allocated or any(y.is_updated for y in x.params) for x in signatures
    ):
        functions = [(x.name, [param[:-1] for param in x.params], *x[2:-2]) for x in signatures]
        version = _OLDEST_VERSION
    return json.dumps({"format": "loopwright library", "version": version, "functions": functions})


def read_manifest(text: bytes) -> list[Signature]:
    """Parses the text that `manifest` wrote. Refuses a format version that it does not know."""
    document = json.loads(text)
    if not _OLDEST_VERSION <= (version := document["version"]) <= FORMAT_VERSION:
        remedy = "Upgrade Loopwright" if version > FORMAT_VERSION else "Export it again"
        raise LoopwrightError(
            f"the library has format version {version}, and this release of Loopwright "
            f"reads versions {_OLDEST_VERSION} to {FORMAT_VERSION}. {remedy}."
        )
    return [
        Signature(
            name,
            tuple(Param(n, t, s if s is None else tuple(s), *out) for n, t, s, *out in params),
            tuple(Size(*size) for size in sizes),
            tuple(checks),
            device,
            *(tuple(x if isinstance(x, str) else tuple(x) for x in own) for own in rest),  # type: ignore[arg-type]
        )
        for name, params, sizes, checks, device, *rest in document["functions"]
    ]
