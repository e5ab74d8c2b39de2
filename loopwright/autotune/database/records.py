"""The tuning log: a file with one JSON record on each line, appended as each trial ends.

A record holds only data, so reading a log runs no code.
"""

from __future__ import annotations

import codecs
import io
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from loopwright import cache
from loopwright.autotune.database import index
from loopwright.autotune.database.recipe import Recipe
from loopwright.errors import LoopwrightError
from loopwright.files import write_atomically

FORMAT_VERSION = 1

_OTHER_FILES = (".py", ".ipynb", ".c", ".h", ".so", ".onnx", ".html", ".md")  # never taken as logs
_RECORD = re.compile(rb'^(\xef\xbb\xbf)?[ \t]*\{.*"workload"', re.MULTILINE)
_MOST_LISTED = 5  # line numbers in a warning

LogPath = str | os.PathLike[str] | None


class Task(NamedTuple):
    """What a record was measured for: a program, a machine and sizes. It applies to no other."""

    workload: str
    target: str
    threads: int
    sizes: tuple[int, ...] = ()  # the symbolic ones, in the program's order

    @property
    def machine(self) -> tuple[str, int]:
        return self.target, self.threads


class TaskInfo(NamedTuple):
    """The facts about a task that reports show."""

    name: str
    flops: int
    bytes: int
    program: str | None = None  # as JSON, without constants; on the first record of a run

    def gflops(self, seconds: float) -> float:
        return self.flops / seconds / 1e9


class Prediction(NamedTuple):
    """What the search knew of a schedule before measuring it. The learned model trains on it."""

    version: int = 0  # the space's `features_version`
    choice: Sequence[Sequence[int]] = ()
    estimate: float = 1.0  # seconds, by the models that need no trial
    predicted: float = 1.0  # seconds, by the model that learns from trials
    features: Sequence[float] = ()
    slowdown: float = 1.0  # of the machine during the trial, as a known schedule showed it


class Record(NamedTuple):
    """One line of the log: a trial, or the winner of a run."""

    task: Task
    about: TaskInfo
    recipe: Recipe
    seconds: float | None  # None if the trial failed
    error: str | None = None
    is_winner: bool = False  # it beat the other finalists of a run, when they were timed again
    prediction: Prediction = Prediction()
    is_exact: bool = False  # it won with exact=True, so it did not compete with Winograd

    @property
    def steady_seconds(self) -> float:
        """Its likely time on a quiet machine, which only the search uses."""
        return (self.seconds or math.inf) / self.prediction.slowdown

    def as_winner(self, exact: bool) -> Record:
        return self._replace(is_winner=True, is_exact=exact)


class Log:
    """A file of records that several processes may share. It need not exist yet."""

    def __init__(self, path: LogPath) -> None:
        if path is None:
            path = cache.folder() / "tuning.jsonl"
        if not isinstance(path, str | os.PathLike):
            raise LoopwrightError(f"log must be a path or None, got {path!r}.")
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111

    def read(self, workload: str | None = None) -> list[Record]:
        """Returns the records of `workload`, or all. Warns about the lines that cannot be read."""
        records = (line for line in self._parsed(workload) if isinstance(line, Record))
        return [x for x in records if workload in (None, x.task.workload)]

    def version(self) -> tuple[int, ...]:
        """Returns something that changes whenever the records do, without reading them."""
        with self._opened() as file:
            return index.status(file) if file and file.peek() else ()

    def rewrite(self, change: Callable[[list[Record]], Sequence[Record]]) -> None:
        """Replaces the records as one step. Lines that cannot be read are kept as they are."""
        self.require_writable()
        with self._locked():
            lines = self._parsed()
            records = change([line for line in lines if isinstance(line, Record)])
            unread = b"".join(line + b"\n" for line in lines if isinstance(line, bytes))
            write_atomically(self.path.resolve(), unread + _text(records), 0o666)

    def require_writable(self) -> None:
        """Creates the log if need be, and refuses a file that holds something else."""
        content = self._content().removeprefix(codecs.BOM_UTF8).strip()
        if self.path.suffix in _OTHER_FILES or (content and not _RECORD.search(content)):
            raise LoopwrightError(f"{self.path} is not a tuning log. Name a file such as f.jsonl.")
        self.append()

    def append(self, *records: Record) -> None:
        lines = _text(records)
        with self._locked(), self.path.open("a+b", buffering=0) as file:
            if (size := file.tell()) and lines:  # a killed writer may have left half a line
                file.seek(-1, os.SEEK_END)
                lines = b"\n" * (file.read(1) != b"\n") + lines
            try:
                while lines:
                    lines = lines[file.write(lines) :]
            except OSError:  # a full disk must not leave half a line
                file.truncate(size)
                raise

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Holds the log's lock. That is a separate file, because `rewrite` replaces the log."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{self.path.resolve()}.lock"):
                yield
        except OSError as error:
            raise LoopwrightError(f"cannot write the log {self.path}: {error.strerror}.") from error

    def _parsed(self, workload: str | None = None) -> list[Record | bytes]:
        """Returns each line as a record, or as bytes if it is unreadable. Warns once per reason."""
        lines: list[Record | bytes] = []
        skipped: dict[str, list[int]] = {}
        for number, line in self._lines(workload):
            try:
                if text := line.decode("utf-8-sig").strip():
                    lines.append(_decode(json.loads(text)))
            except Exception as error:  # any field may be missing, or of any type or size
                reason = str(error) if isinstance(error, LoopwrightError) else "it is damaged"
                skipped.setdefault(reason, []).append(number)
                lines.append(line)
        for reason, (first, *others) in skipped.items():
            listed = ", ".join(map(str, others[:_MOST_LISTED]))
            listed += f" and {len(others) - _MOST_LISTED} more" * (len(others) > _MOST_LISTED)
            rest = f" The same goes for line{'s' * (len(others) > 1)} {listed}." * bool(others)
            warnings.warn(f"{self.path}, line {first}: skipped, as {reason}.{rest}", stacklevel=3)
        return lines

    def _lines(self, workload: str | None) -> Iterable[tuple[int, bytes]]:
        if workload is None:
            return enumerate(self._content().splitlines(), 1)
        with self._opened() as file:
            return index.lines_of(file, workload) if file else ()

    def _content(self) -> bytes:
        with self._opened() as file:
            return file.read() if file else b""

    @contextmanager
    def _opened(self) -> Iterator[io.BufferedReader | None]:
        try:
            if not self.path.exists():
                yield None
                return
            with self.path.open("rb") as file:
                if file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                    raise LoopwrightError(f"the log {self.path} is in UTF-16. Save it as UTF-8.")
                yield file
        except OSError as error:
            raise LoopwrightError(f"cannot read the log {self.path}: {error.strerror}.") from error


def require_no_log(path: Path) -> None:
    """Raises if writing a report to `path` would overwrite a log, even a damaged one."""
    with suppress(OSError):  # the write will say what is wrong
        if path.suffix == ".jsonl" or (path.is_file() and _RECORD.search(path.read_bytes())):
            raise LoopwrightError(f"{path} is a tuning log. Name another file for the report.")


def ranked(records: Sequence[Record], task: Task, exact: bool = False) -> list[Record]:
    """Returns the successful records of `task`, the best first.

    The fastest of many noisy trials is partly lucky, so a winner outranks all earlier records that
    could have competed with it. With `exact`, Winograd records are left out.
    """
    own: list[Record] = []
    for record in (x for x in records if x.task == task and not (exact and x.recipe.winograd)):
        if record.seconds is None:  # a failure overrules what the same recipe did before
            own = [x for x in own if x.recipe != record.recipe]
        else:
            own.append(record)
    winners = [n for n, record in enumerate(own) if record.is_winner]
    last = max(winners, default=0)
    last_open = max((n for n in winners if not own[n].is_exact), default=0)

    def rank(n: int) -> tuple[bool, float | None]:
        return n < (last_open if own[n].recipe.winograd else last), own[n].seconds

    return [own[n] for n in sorted(range(len(own)), key=rank)]


def trials_of(records: Sequence[Record]) -> list[Record]:
    """Returns the trial records, or the winner records if there is nothing else."""
    return [record for record in records if not record.is_winner] or list(records)


def program_of(records: Sequence[Record]) -> str | None:
    """Returns the JSON of a task's program, which only some of its records hold."""
    return next((x.about.program for x in records if x.about.program), None)


def by_task(records: Sequence[Record]) -> dict[Task, list[Record]]:
    groups: dict[Task, list[Record]] = {}
    for record in records:
        groups.setdefault(record.task, []).append(record)
    return groups


def best_of(records: Sequence[Record]) -> list[Record]:
    """Returns each task's best record, and its best `exact` one if that is another.

    Each is marked as a winner and holds its task's program, so the other records can be dropped.
    """
    kept = []
    for task, own in by_task(records).items():
        firsts = [x for exact in (True, False) for x in ranked(own, task, exact)[:1]]
        for record in firsts[-1:] if firsts and firsts[0] is firsts[-1] else firsts:
            about = record.about._replace(program=program_of(own))
            kept.append(record._replace(about=about, is_winner=True))
    return kept


def _text(records: Sequence[Record]) -> bytes:
    return "".join(json.dumps(_encode(x), separators=(",", ":")) + "\n" for x in records).encode()


def _encode(record: Record) -> dict[str, Any]:
    features = [float(f"{x:.5g}") for x in record.prediction.features]
    search = record.prediction._replace(features=features)._asdict()
    return {
        "version": FORMAT_VERSION,
        **record.task._asdict(),
        "seconds": record.seconds,
        "error": record.error,
        "winner": record.is_winner,
        **({"exact": True} if record.is_exact else {}),
        "winograd": record.recipe.winograd,
        "config": record.recipe.config,
        "fingerprint": record.recipe.fingerprint,
        "trace": record.recipe.trace,
        "about": record.about._asdict(),
        "search": {key: x for key, x in search.items() if (key, x) != ("slowdown", 1)},
    }


def _decode(row: Any) -> Record:
    if row["version"] != FORMAT_VERSION:
        raise LoopwrightError(
            f"its format version is {row['version']!r}, and this release reads {FORMAT_VERSION}"
        )
    about, search, config = row["about"], row["search"], row["config"]
    prediction = Prediction(
        int(search["version"]),
        tuple(tuple(map(int, options)) for options in search["choice"]),
        float(search["estimate"]),
        float(search["predicted"]),
        tuple(map(float, search["features"])),
        max(1.0, float(search.get("slowdown", 1))),
    )
    sizes, program = tuple(map(int, row["sizes"])), about["program"] and str(about["program"])
    record = Record(
        Task(str(row["workload"]), str(row["target"]), int(row["threads"]), sizes),
        TaskInfo(str(about["name"]), int(about["flops"]), int(about["bytes"]), program),
        Recipe(
            list(row["trace"]),
            int(row["winograd"]),
            config and {k: str(v) for k, v in config.items()},
            row["fingerprint"] and str(row["fingerprint"]),
        ),
        None if row["seconds"] is None else float(row["seconds"]),
        row["error"] and str(row["error"]),
        bool(row["winner"]),
        prediction,
        bool(row.get("exact")),
    )
    measured = 1 if record.seconds is None else record.seconds
    times = measured, prediction.estimate, prediction.predicted, prediction.slowdown
    are_finite = all(abs(x) < 1e38 for x in prediction.features)
    if not (are_finite and all(0 < x < math.inf for x in times)):
        raise ValueError(row)
    return record
