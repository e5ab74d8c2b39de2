"""`jit`: finds the path that a call takes among those compiled, or else traces it."""

from __future__ import annotations

import functools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

from loopwright.errors import LoopwrightError
from loopwright.graph.graph import Graph, upstream
from loopwright.graph.node import Array
from loopwright.numpy import _scopes
from loopwright.numpy._arrays import strides_of
from loopwright.numpy._jit import on_gpu
from loopwright.numpy._jit.frames import Frame, Habits
from loopwright.numpy._jit.paths import Path, writes_an_alias
from loopwright.numpy._jit.recording import BY_IDENTITY, Recording, RefusedLogError
from loopwright.numpy._jit.trace import Rewinder
from loopwright.runtime import devices

MOST_PATHS = 8  # for one signature
MOST_SIGNATURES = 64
MOST_NODES = 50_000
_ATTEMPTS = 5
_CHANGES = 2  # of a number, after which it is traced
_WRITES_AN_ALIAS = "it writes an array that shares memory with another"

_tracing = threading.RLock()  # a trace puts stand-ins where other threads would find them


class EagerWarning(UserWarning):
    """A function under `lw.jit` runs eagerly. It is given once for each, and says why."""


def jit(f: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compiles `f` when it is called, once for each signature and each path through its branches.

    ```python
    @lw.jit
    def step(w, x):
        w -= 0.1 * lw.grad(loss)(w, x)
    ```

    The signature is the shapes and dtypes of the arrays that `f` takes or names, and the values of
    the other things. A compiled call writes and binds arrays as `f` does, and draws new numbers
    from `np.random`, but skips other side effects, such as `print`. What cannot be compiled runs
    eagerly, with an `EagerWarning`.

    `options` are those of `Graph.compile`. Without `f`, it returns a decorator. The result's
    attribute `graphs` lists what was compiled so far, to print, tune or export.
    """
    if unknown := options.keys() - {"target", "log", "threads", "exact", "progress"}:
        raise LoopwrightError(f"jit has no option {min(unknown)}. It takes those of Graph.compile.")
    if f is not None and not callable(f):
        raise LoopwrightError(f"jit takes a function, got {f!r}.")
    return functools.partial(jit, **options) if f is None else Jitted(f, options)


class Jitted:
    """What `jit` returns."""

    def __init__(self, f: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._function, self._options, self._habits = f, options, Habits()
        self._paths: dict[Hashable, list[Path] | None] = {}  # None where it runs eagerly
        self._latest: dict[Hashable, list[Any]] = {}  # the numbers, by all the rest of a key
        self._changes: Counter[int] = Counter()
        self._name, self._has_warned = getattr(f, "__name__", "a function"), False
        self.graphs: list[Graph] = []

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"lw.jit({self._function!r})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _scopes.current() is not None:  # it becomes part of whatever is being traced
            return self._function(*args, **kwargs)
        with _tracing:
            frame = Frame(self._function, args, kwargs, self._habits)
        key = frame.key, (device := devices.current_gpu())
        if (paths := self._paths.get(key, [])) is None:
            return self._function(*args, **kwargs)
        if frame.obstacle:
            return self._eagerly(frame.obstacle, args, kwargs)
        if not paths and frame.has_keys_by_identity():
            return self._eagerly(BY_IDENTITY, args, kwargs)
        if paths and paths[0].writes_an_alias(frame):
            return self._eagerly(_WRITES_AN_ALIAS, args, kwargs)
        if found := _taken(paths, frame):
            for tally in found[0].effects.skipped:
                tally.skipped_by = self._name
            return found[0].effects.apply(frame, found[1])
        if len(paths) >= MOST_PATHS:
            self._paths[key] = None
            reason = f"its data has taken it along more than {MOST_PATHS} paths"
            return self._eagerly(reason, args, kwargs)
        if not paths and len(self._paths) >= MOST_SIGNATURES:
            return self._eagerly(f"it has met {MOST_SIGNATURES} other signatures", args, kwargs)
        try:
            with _tracing:
                return self._traced(frame, args, kwargs, device)
        except RefusedLogError as error:
            logs = error.logs
        result = self._function(*args, **kwargs)  # an error of its own comes again here
        self._habits.tallies.update(logs)
        for log in logs:
            log.note_read(self._name)
        return result

    def _traced(self, frame: Frame, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        function = self._function
        frame, recording = self._recorded(frame, args, kwargs)
        trace, effects, key = recording.trace, recording.effects, (frame.key, device)
        roots = [*trace.guards, *recording.outputs, *trace.effects]
        if len(nodes := upstream(roots)) > MOST_NODES:
            trace.give_up(f"it has more than {MOST_NODES:,} operations")
        has_alias = on_gpu.writes_an_alias if device else writes_an_alias
        if has_alias(frame, effects, list(trace.inputs.values())):
            if trace.performed:
                raise LoopwrightError(
                    "lw.jit cannot run a function that communicates, looks at the result, and "
                    "writes an array that shares memory with another. Pass it a copy."
                )
            recording.undo()
            return self._eagerly(_WRITES_AN_ALIAS, args, kwargs)
        recording.count()
        if trace.obstacle:
            self._warn(trace.obstacle)
            self._paths[key] = None
            trace.perform()
            return effects.apply(frame, recording.values())

        used = set(nodes)
        inputs = [x for x in trace.inputs if x in used]
        graph = Graph(inputs, roots, getattr(function, "__name__", "function"))
        options = {"target": "cuda"} | self._options if device else self._options
        executable = graph.compile(**options)
        values, guards = [trace.value(x) for x in inputs], len(trace.guards)
        if trace.performed:  # the native code would repeat those effects
            trace.perform()
            outputs = recording.values()
        elif device:
            outputs = on_gpu.run(executable, values, guards)[guards:]
        else:
            outputs = executable.run(values)[guards:]
        path = (on_gpu.GpuPath if device else Path)(
            executable,
            [trace.inputs[x] for x in inputs],
            [draw for draw, _ in trace.draws],
            [x.tobytes() for x in trace.guards.values()],
            list(map(strides_of, frame.leaves)) if trace.needs_strides else None,
            bool(trace.guards) or trace.has_host_steps,
            effects,
            frame.kept,
        )
        self.graphs.append(graph)
        self._paths[key] = [path, *(self._paths.get(key) or ())]
        return effects.apply(frame, outputs)

    def _recorded(self, frame: Frame, args: Any, kwargs: dict[str, Any]) -> tuple[Frame, Recording]:
        """What a function changes by itself would give each call a new signature.

        So a trace that shows such a change is undone and made again. A number is then traced, and a
        counter or a log that it does not read is only watched.
        """
        habits = self._habits
        if self._note_numbers(frame):
            frame = Frame(self._function, args, kwargs, habits)
        for attempts_left in reversed(range(_ATTEMPTS)):
            recording = Recording(self._function, frame)
            watched = {*frame.logs, *frame.counters.values()}
            habits.tallies.update(recording.read, recording.unread)
            try:
                for tally in recording.read:
                    tally.note_read(self._name)
            except LoopwrightError:
                recording.undo()
                raise
            changed = {n for slot in recording.rewritten for n in frame.number_slots[slot]}
            is_settled = (
                changed <= habits.varying
                and watched.issuperset(recording.unread)
                and watched.isdisjoint(recording.read)
            )
            if is_settled or recording.trace.obstacle or not attempts_left:
                break
            habits.varying |= changed
            if recording.trace.performed:  # effects cannot be undone, so the next call traces anew
                break
            recording.undo()
            frame = Frame(self._function, args, kwargs, habits)
        return frame, recording

    def _note_numbers(self, frame: Frame) -> bool:
        """Returns whether a number has now varied enough to be traced."""
        earlier, self._latest[frame.key[0]] = self._latest.get(frame.key[0], ()), frame.numbers
        pairs = enumerate(zip(earlier, frame.numbers, strict=False))
        self._changes.update(n for n, (a, b) in pairs if a != b and type(b) in (int, float))
        new = {n for n, count in self._changes.items() if count >= _CHANGES} - self._habits.varying
        self._habits.varying |= new
        return bool(new)

    def _eagerly(self, reason: str, args: Any, kwargs: dict[str, Any]) -> Any:
        self._warn(reason)
        return self._function(*args, **kwargs)

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"lw.jit runs {self._name} eagerly, as {reason}."
            warnings.warn(message, EagerWarning, stacklevel=4)


def _taken(paths: list[Path], frame: Frame) -> tuple[Path, list[Array]] | None:
    """Runs the likeliest path. The first guard that fails says which others are still possible."""
    candidates = [x for x in paths if x.takes(frame)]
    while candidates:
        path = candidates.pop(0)
        rewind = Rewinder() if path.is_speculative else None
        try:
            outputs = path.run(frame, rewind)
        except Exception:
            if rewind is None:
                raise
            rewind()  # on the wrong path, an index may well be out of range
            continue
        seen = [x.tobytes() for x in outputs[: len(path.guards)]]
        if seen == path.guards:
            if path is not paths[0]:
                paths[:] = [path, *(x for x in paths if x is not path)]
            return path, outputs[len(seen) :]
        assert rewind
        rewind()
        end = 1 + next(n for n, (a, b) in enumerate(zip(seen, path.guards, strict=True)) if a != b)
        candidates = [x for x in candidates if x.guards[:end] == seen[:end]]
    return None
