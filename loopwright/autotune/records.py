"""The tuning log: one JSON record to a line, appended as each trial ends. It holds only data."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from loopwright import cache
from loopwright.autotune.recipe import Recipe
from loopwright.errors import LoopwrightError
from loopwright.files import write_atomically

FORMAT_VERSION = 1

_OTHER_FILES = (".py", ".ipynb", ".c", ".h", ".so", ".onnx", ".html", ".md")

LogPath = str | os.PathLike[str] | None


class Task(NamedTuple):
    """A record applies only to the task that it was measured for."""

    workload: str
    target: str
    threads: int
    sizes: tuple[int, ...] = ()  # the symbolic ones, in the program's order


class About(NamedTuple):
    """What a person wants to know of a task."""

    name: str
    flops: int
    bytes: int
    program: str | None = None  # as JSON, without constants; on the first record of a run


class Guess(NamedTuple):
    """What the search knew of a schedule. The recipe does not depend on any of it."""

    version: int = 0
    choice: Sequence[Sequence[int]] = ()
    estimate: float = 1.0  # seconds, by the analytic model
    predicted: float = 1.0  # and by the learned one
    features: Sequence[float] = ()


class Record(NamedTuple):
    task: Task
    about: About
    recipe: Recipe
    seconds: float | None  # None if the trial failed
    error: str | None = None
    is_winner: bool = False  # it beat the other finalists of a run, when they were timed again
    guess: Guess = Guess()


class Log:
    def __init__(self, path: LogPath) -> None:
        if path is None:
            path = cache.folder() / "tuning.jsonl"
        if not isinstance(path, str | os.PathLike):
            raise LoopwrightError(f"log must be a path or None, got {path!r}.")
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111

    def read(self) -> list[Record]:
        """Every record that can be read. Each line that cannot gives a warning."""
        return [line for line in self._parsed() if isinstance(line, Record)]

    def rewrite(self, change: Callable[[list[Record]], Sequence[Record]]) -> None:
        """Replaces the records as one step. Lines that cannot be read are kept as they are."""
        with self._locked():
            lines = list(self._parsed())
            records = change([line for line in lines if isinstance(line, Record)])
            unread = b"".join(line + b"\n" for line in lines if isinstance(line, bytes))
            write_atomically(self.path.resolve(), unread + _text(records), 0o666)

    def append(self, *records: Record) -> None:
        """Adds records. With none, it checks that the log can be written."""
        lines = _text(records)
        with self._locked(), self.path.open("a+b") as file:
            if file.tell() and lines:  # a killed writer may have left half a line
                file.seek(-1, os.SEEK_END)
                lines = b"\n" * (file.read(1) != b"\n") + lines
            file.write(lines)

    @contextmanager
    def keeping_rewrites(self, is_exact: bool) -> Iterator[None]:
        """Around an exact search, whose winners must not outrank faster ones that it left out."""
        tops = (
            ranked(own, task)[:1] for task, own in by_task(self.read() if is_exact else ()).items()
        )
        champions = [x for top in tops for x in top if x.recipe.winograd]
        yield
        records = self.read() if champions else []
        for old in champions:
            (new,) = ranked(records, old.task)[:1]
            if (old.seconds or 0) < (new.seconds or 0):
                self.append(old._replace(is_winner=True))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if self.path.suffix in _OTHER_FILES:
            raise LoopwrightError(f"{self.path} is not a tuning log. Name a file such as f.jsonl.")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{self.path}.lock"):
                yield
        except OSError as error:
            raise LoopwrightError(f"cannot write the log {self.path}: {error.strerror}.") from error

    def _parsed(self) -> Iterator[Record | bytes]:
        for number, line in enumerate(self._lines(), 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    yield _decode(json.loads(text))
            except (
                ValueError,
                LookupError,
                TypeError,
                AttributeError,
                OverflowError,
                RecursionError,
            ) as error:
                reason = error if isinstance(error, _OtherVersionError) else "it is damaged"
                warnings.warn(f"{self.path}, line {number}: skipped, as {reason}.", stacklevel=3)
                yield line

    def _lines(self) -> Iterator[bytes]:
        try:
            content = self.path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            raise LoopwrightError(f"cannot read the log {self.path}: {error.strerror}.") from error
        if content.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise LoopwrightError(f"the log {self.path} is in UTF-16. Save it as UTF-8.")
        yield from content.splitlines()


def ranked(records: Sequence[Record], task: Task, exact: bool = False) -> list[Record]:
    """The successful records of `task`, the one to trust most first.

    The fastest of many noisy trials is partly lucky, so a winner outranks the trials before it.
    """
    own: list[Record] = []
    for record in (x for x in records if x.task == task):
        if record.seconds is None:  # a failure overrules what the same recipe did before
            own = [x for x in own if x.recipe != record.recipe]
        else:
            own.append(record)
    own = [record for record in own if not (exact and record.recipe.winograd)]
    last = max((n for n, record in enumerate(own) if record.is_winner), default=0)
    order = sorted(range(len(own)), key=lambda n: (n < last, own[n].seconds))
    return [own[n] for n in order]


def by_task(records: Sequence[Record]) -> dict[Task, list[Record]]:
    groups: dict[Task, list[Record]] = {}
    for record in records:
        groups.setdefault(record.task, []).append(record)
    return groups


def best_of(records: Sequence[Record]) -> list[Record]:
    """The records that `lw.compile` can pick, with and without `exact`, each with its program."""
    kept = []
    for task, own in by_task(records).items():
        program = next((x.about.program for x in own if x.about.program), None)
        firsts = [x for exact in (True, False) for x in ranked(own, task, exact)[:1]]
        for record in firsts[-1:] if firsts and firsts[0] is firsts[-1] else firsts:
            kept.append(
                record._replace(about=record.about._replace(program=program), is_winner=True)
            )
    return kept


class _OtherVersionError(ValueError):
    pass


def _text(records: Sequence[Record]) -> bytes:
    return "".join(json.dumps(_encode(x), separators=(",", ":")) + "\n" for x in records).encode()


def _encode(record: Record) -> dict[str, Any]:
    features = [float(f"{x:.5g}") for x in record.guess.features]
    return {
        "version": FORMAT_VERSION,
        **record.task._asdict(),
        "seconds": record.seconds,
        "error": record.error,
        "winner": record.is_winner,
        "winograd": record.recipe.winograd,
        "config": record.recipe.config,
        "fingerprint": record.recipe.fingerprint,
        "trace": record.recipe.trace,
        "about": record.about._asdict(),
        "search": record.guess._replace(features=features)._asdict(),
    }


def _decode(row: Any) -> Record:
    if row["version"] != FORMAT_VERSION:
        raise _OtherVersionError(
            f"its format version is {row['version']!r}, and this release reads {FORMAT_VERSION}"
        )
    about, search, config = row["about"], row["search"], row["config"]
    guess = Guess(
        int(search["version"]),
        tuple(tuple(map(int, options)) for options in search["choice"]),
        float(search["estimate"]),
        float(search["predicted"]),
        tuple(map(float, search["features"])),
    )
    record = Record(
        Task(
            str(row["workload"]),
            str(row["target"]),
            int(row["threads"]),
            tuple(map(int, row["sizes"])),
        ),
        About(
            str(about["name"]),
            int(about["flops"]),
            int(about["bytes"]),
            about["program"] and str(about["program"]),
        ),
        Recipe(
            list(row["trace"]),
            int(row["winograd"]),
            config and {k: str(v) for k, v in config.items()},
            row["fingerprint"] and str(row["fingerprint"]),
        ),
        None if row["seconds"] is None else float(row["seconds"]),
        row["error"] and str(row["error"]),
        bool(row["winner"]),
        guess,
    )
    times = (guess.estimate, guess.predicted, 1 if record.seconds is None else record.seconds)
    if not all(0 < x < math.inf for x in times) or not all(abs(x) < 1e38 for x in guess.features):
        raise ValueError(row)
    return record
