"""Takes snapshots of a model's files. It does not import onnx, as a warm start need not."""

from __future__ import annotations

import io
import os
from dataclasses import dataclass, field
from pathlib import Path

from loopwright.errors import LoopwrightError
from loopwright.files import as_path
from loopwright.graph.ir.snapshots import Snapshot

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True, eq=False)
class ModelFiles:
    """A model's own file, and those with its external data that have been asked for."""

    model: Snapshot
    path: Path | None
    data: dict[str, Snapshot] = field(default_factory=dict)

    @staticmethod
    def of(source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> ModelFiles:
        if isinstance(source, str | os.PathLike):
            return ModelFiles(_read(path := as_path(source)), path)
        return ModelFiles(_checked(Snapshot(io.BytesIO(source)), "the model"), None)

    @property
    def name(self) -> str:
        return str(self.path or "the model")

    def external(self, location: str) -> Snapshot:
        """Returns a file of external data, which must be in the model's folder."""
        if location not in self.data:
            self.data[location] = _read(self._path_of(location))
        return self.data[location]

    def _path_of(self, location: str) -> Path:
        if self.path is None:
            raise missing_path(location)
        relative, root = as_path(location), Path(os.path.realpath(self.path.parent))
        path = Path(os.path.realpath(root / relative))
        # In a model hub's cache, the model and its data are both links into one other folder.
        is_own = (
            path.is_relative_to(root) or path.parent == Path(os.path.realpath(self.path)).parent
        )
        if relative.is_absolute() or ".." in relative.parts or not is_own:
            raise LoopwrightError(
                f"its data, {location!r}, leads outside the model's folder. "
                f"Copy the file into {root}."
            )
        if not os.path.isfile(path):  # noqa: PTH113  `is_file` may raise
            raise LoopwrightError(f"the file of its data, {path}, is missing.")
        return path


def missing_path(location: str) -> LoopwrightError:
    return LoopwrightError(f"its data is in the file {location!r}. Pass the model's path.")


def _read(path: Path) -> Snapshot:
    try:
        if path.exists() and not path.is_file():
            raise LoopwrightError(f"cannot read {path}: it is not a regular file.")
        with path.open("rb") as file:
            return _checked(Snapshot(file), str(path))
    except OSError as error:
        raise LoopwrightError(f"cannot read {path}: {error.strerror}.") from error


def _checked(snapshot: Snapshot, name: str) -> Snapshot:
    if snapshot.content[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise LoopwrightError(
            f"{name} is a Git LFS pointer. Fetch the file itself with `git lfs pull`."
        )
    return snapshot
