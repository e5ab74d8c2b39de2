"""The tuning log: one JSON record to a line, appended as each trial ends. It holds only data."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import platformdirs

from loopwright.errors import LoopwrightError
from loopwright.schedule.trace import Step

FORMAT_VERSION = 1

LogPath = str | os.PathLike[str] | None


class Task(NamedTuple):
    """A record applies only to the task that it was measured for."""

    workload: str
    target: str
    threads: int


class Record(NamedTuple):
    task: Task
    trace: list[Step]
    seconds: float | None  # None if the trial failed
    error: str | None = None
    is_winner: bool = False  # it beat the other finalists of a run, when they were timed again
    # What the search knew of the schedule. The trace does not depend on any of it.
    features_version: int = 0
    choice: Sequence[Sequence[int]] = ()
    estimate: float = 1.0
    features: Sequence[float] = ()


class Log:
    def __init__(self, path: LogPath) -> None:
        if path is None:
            folder = os.environ.get("LOOPWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir(
                "loopwright"
            )
            path = Path(folder) / "tuning.jsonl"
        if not isinstance(path, str | os.PathLike):
            raise LoopwrightError(f"log must be a path or None, got {path!r}.")
        self.path = Path(path).expanduser()

    def read(self) -> list[Record]:
        """Every record that can be read. Each line that cannot gives a warning."""
        records = []
        for number, line in enumerate(self._lines(), 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    records.append(_decode(json.loads(text)))
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                reason = error if isinstance(error, _OtherVersionError) else "it is damaged"
                warnings.warn(f"{self.path}, line {number}: skipped, as {reason}.", stacklevel=2)
        return records

    def append(self, *records: Record) -> None:
        """Adds records. With none, it checks that the log can be written."""
        lines = "".join(json.dumps(_encode(x), separators=(",", ":")) + "\n" for x in records)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{self.path}.lock"), self.path.open("a+b") as file:
                if file.tell() and lines:  # a killed writer may have left half a line
                    file.seek(-1, os.SEEK_END)
                    lines = "\n" * (file.read(1) != b"\n") + lines
                file.write(lines.encode())
        except OSError as error:
            raise LoopwrightError(f"cannot write the log {self.path}: {error.strerror}.") from error

    def _lines(self) -> Iterator[bytes]:
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return
        except OSError as error:
            raise LoopwrightError(f"cannot read the log {self.path}: {error.strerror}.") from error
        if content.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise LoopwrightError(f"the log {self.path} is in UTF-16. Save it as UTF-8.")
        yield from content.splitlines()


def ranked(records: Sequence[Record], task: Task) -> list[Record]:
    """The successful records of `task`, the one to trust most first.

    The fastest of many noisy trials is partly lucky, so a winner outranks the trials before it.
    """
    own = [record for record in records if record.task == task and record.seconds is not None]
    last = max((n for n, record in enumerate(own) if record.is_winner), default=0)
    order = sorted(range(len(own)), key=lambda n: (n < last, own[n].seconds))
    return [own[n] for n in order]


class _OtherVersionError(ValueError):
    pass


def _encode(record: Record) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        **record.task._asdict(),
        "seconds": record.seconds,
        "error": record.error,
        "winner": record.is_winner,
        "trace": record.trace,
        "search": {
            "version": record.features_version,
            "choice": record.choice,
            "estimate": record.estimate,
            "features": [float(f"{x:.5g}") for x in record.features],
        },
    }


def _decode(row: Any) -> Record:
    if row["version"] != FORMAT_VERSION:
        raise _OtherVersionError(
            f"its format version is {row['version']!r}, and this release reads {FORMAT_VERSION}"
        )
    search = row["search"]
    record = Record(
        Task(str(row["workload"]), str(row["target"]), int(row["threads"])),
        list(row["trace"]),
        None if row["seconds"] is None else float(row["seconds"]),
        row["error"],
        bool(row["winner"]),
        int(search["version"]),
        tuple(tuple(map(int, options)) for options in search["choice"]),
        float(search["estimate"]),
        tuple(map(float, search["features"])),
    )
    times = (record.estimate, 1 if record.seconds is None else record.seconds)
    if not all(0 < x < math.inf for x in times) or not all(abs(x) < 1e38 for x in record.features):
        raise ValueError(row)
    return record
