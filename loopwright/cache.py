"""The on-disk cache of compiled code.

Each entry is one file, written atomically, so processes share the cache without a lock. An entry
that fails its checksum is rebuilt, and a failure to write is ignored. Entries are pickles that hold
native code, so the folder must be trusted.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TypeVar

import platformdirs

from loopwright.errors import LoopwrightError
from loopwright.files import write_atomically

T = TypeVar("T")

_DEFAULT_MEGABYTES = 512
_SHARDS = 16  # subfolders, each with its share of the size, so that a write scans only one

_is_bypassed = ContextVar("is_bypassed", default=False)


def folder() -> Path:
    """Returns the folder for code and the default log, which LOOPWRIGHT_CACHE_DIR overrides."""
    given = os.environ.get("LOOPWRIGHT_CACHE_DIR")
    # `Path.expanduser` would raise for a user who has no home.
    return Path(os.path.expanduser(given or platformdirs.user_cache_dir("loopwright")))  # noqa: PTH111


def disk_cached(key: object, make: Callable[[], T]) -> T:
    """Returns `make()`, from the cache if this compiler has seen a key with the same `repr`."""
    if _is_bypassed.get() or not (room := _capacity() // _SHARDS):
        return make()
    name = hashlib.sha256(ascii((_compiler(), key)).encode()).hexdigest()
    path = folder() / "code" / name[0] / name
    with suppress(OSError):
        content = path.read_bytes()
        if content[:32] == _checksum(name, content[32:]):
            with suppress(OSError):
                os.utime(path)  # `_trim` evicts the least recently used entries
            return pickle.loads(content[32:])  # type: ignore[no-any-return]
    value = make()
    if len(content := pickle.dumps(value)) + 32 <= room:
        with suppress(OSError, LoopwrightError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(path, _checksum(name, content) + content, 0o600)
            _trim(path.parent, room)
    return value


def is_on() -> bool:
    """Whether the cache is enabled. LOOPWRIGHT_CACHE_MB=0 disables it."""
    return _capacity() > 0


@contextmanager
def bypassed() -> Iterator[None]:
    """Turns the cache off in this thread, for code that would only evict what is of use."""
    token = _is_bypassed.set(True)
    try:
        yield
    finally:
        _is_bypassed.reset(token)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _trim(shard: Path, room: int) -> None:
    found = []
    for entry in os.scandir(shard):
        with suppress(OSError):  # another process may be trimming too
            found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(found, reverse=True):
        if (room := room - size) < 0:
            Path(path).unlink(missing_ok=True)


def _capacity() -> int:
    text = os.environ.get("LOOPWRIGHT_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not (text.isascii() and text.isdigit()):
        raise LoopwrightError(
            f"LOOPWRIGHT_CACHE_MB must be a whole number, or 0 for no cache, got {text!r}."
        )
    return int(text) << 20


@cache
def _compiler() -> bytes:
    """Returns a fingerprint of the package's files. A version number would miss local edits."""
    import llvmlite

    digest = hashlib.sha256(f"{sys.version_info[:2]} {llvmlite.__version__}".encode())
    for parent, folders, names in os.walk(Path(__file__).parent):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for name in sorted(names):
            with suppress(OSError):
                status = Path(parent, name).stat()
                digest.update(
                    f"{name} {status.st_size} {status.st_mtime_ns}".encode(errors="replace")
                )
    return digest.digest()
