"""Keeps a model's files out of memory, and caches what is derived from them.

A graph's constants are views of a `Snapshot`. Once a weight is packed, the original is needed only
to pickle or to compile again, so its pages go back to the system. In the cache, such a view is just
an offset.
"""

from __future__ import annotations

import hashlib
import io
import mmap
import pickle
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from loopwright import cache
from loopwright.graph.ir.node import Array, compact

T = TypeVar("T")

_LARGE = 1 << 20  # bytes; a smaller file is not worth a file descriptor
_PART = 16 << 20  # bytes that may as well be in memory at once


class _Pages(mmap.mmap):
    """A mapping that is safe to evict, unlike one that a user's array may lie in."""


class Snapshot:
    """A file as it was when it was read, whatever happens to it afterwards.

    A large one is a copy in a temporary file that has no name, mapped read-only.
    """

    def __init__(self, file: BinaryIO) -> None:
        size, _ = file.seek(0, io.SEEK_END), file.seek(0)
        pages = _mapped(iter(partial(file.read, _LARGE), b"")) if size >= _LARGE else None
        file.seek(0)
        self.content: bytes | _Pages = pages or file.read()
        self.memory, digest = np.frombuffer(self.content, np.uint8), hashlib.sha256()
        for start in range(0, self.memory.size, _PART):
            digest.update((part := self.memory[start : start + _PART]).data)
            evict(part)
        self.digest = digest.hexdigest()

    def __reduce__(self) -> Any:
        return Snapshot, (io.BytesIO(self.content),)


def _mapped(parts: Iterable[Any]) -> _Pages | None:
    """Writes `parts` to a temporary file, and maps it. If that fails, memory will do as well."""
    with suppress(OSError), tempfile.TemporaryFile() as copy:
        copy.writelines(parts)
        copy.flush()
        return _Pages(copy.fileno(), 0, access=mmap.ACCESS_READ)
    return None


def paged(array: Array) -> Array | None:
    """Returns a view of a snapshot as a dense, aligned array that stays out of memory, if it can.

    A model's file puts a tensor at any byte, so a large one may need a file of its own.
    """
    if pages_of(array) is None or not array.flags.c_contiguous:
        return None
    if array.flags.aligned or array.nbytes < _PART:
        return array if array.flags.aligned else None
    pages = _mapped([array.reshape(-1).view(np.uint8)])
    return None if pages is None else np.ndarray(array.shape, array.dtype, pages)


def pages_of(array: Array) -> _Pages | None:
    """Returns the mapping of the snapshot that `array` is a view of, if there is one."""
    base: Any = array
    while isinstance(base, np.ndarray | memoryview):
        base = base.obj if isinstance(base, memoryview) else base.base
    return base if isinstance(base, _Pages) else None


def evict(array: Array) -> None:
    """Gives back the memory of a view of a snapshot. Reading it brings it in again."""
    if (pages := pages_of(array)) is not None and array.size:
        origin = np.frombuffer(pages, np.uint8).ctypes.data
        low, high = (x - origin for x in np.lib.array_utils.byte_bounds(array))
        pages.madvise(
            mmap.MADV_DONTNEED, low - low % mmap.PAGESIZE, high - low + low % mmap.PAGESIZE
        )


class Origin(NamedTuple):
    """The files that a graph was made from, and a key for how it was."""

    snapshots: Sequence[Snapshot]
    key: object

    def cached(self, key: object, make: Callable[[], T]) -> T:
        """Like `disk_cached`, for a value that follows from the files, and has views of them."""
        made: list[T] = []

        def pickled() -> bytes | None:
            made.append(make())
            with suppress(pickle.PicklingError, AttributeError, TypeError, RecursionError):
                _Pickler(file := io.BytesIO(), self.snapshots).dump(made[0])
                return file.getvalue()
            return None

        if not cache.is_on():
            return make()
        content = cache.disk_cached(([x.digest for x in self.snapshots], self.key, key), pickled)
        if made or content is None:
            return made[0] if made else make()
        return _Unpickler(io.BytesIO(content), self.snapshots).load()  # type: ignore[no-any-return]


class _Pickler(pickle.Pickler):
    def __init__(self, file: BinaryIO, snapshots: Sequence[Snapshot]) -> None:
        super().__init__(file)
        self._memories = [x.memory for x in snapshots]

    def persistent_id(self, x: Any) -> Any:
        if type(x) is not np.ndarray or not x.size:
            return None
        for n, memory in enumerate(self._memories):
            if 0 <= (offset := x.ctypes.data - memory.ctypes.data) < memory.size:
                return n, offset, x.shape, x.strides, x.dtype
        return (compact(x), x.shape) if compact(x).size < x.size else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, snapshots: Sequence[Snapshot]) -> None:
        super().__init__(file)
        self._memories = [x.memory for x in snapshots]

    def persistent_load(self, parts: Any) -> Array:
        if len(parts) == 2:
            return np.broadcast_to(*parts)
        n, offset, shape, strides, dtype = parts
        return np.ndarray(shape, dtype, self._memories[n], offset, strides)
