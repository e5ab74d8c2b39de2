"""Records the primitives applied to a schedule, as plain data that replays onto a fresh one.

A step is `[primitive, receiver, args, kwargs]`. Stages and axes are numbered in the order in which
the schedule met them, so a trace does not depend on names:

    ["split", {"stage": 2}, [{"axis": 0}], {"factor": 6}]

Traces travel in tuning logs, which people share. So a step only names an intrinsic, and never holds
its code: whoever replays a trace supplies those that are not built in.
"""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar, cast

from loopwright.errors import ScheduleError
from loopwright.ir.expr import Axis, Const
from loopwright.ir.tensor import Operation, Tensor
from loopwright.schedule.intrinsics import catalog
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.schedule.primitives.threads import ThreadAxis, thread_axis

TraceStep = list[Any]
Method = TypeVar("Method", bound=Callable[..., Any])


def primitive(method: Method) -> Method:
    """Marks a method of a stage or schedule as a primitive: it is recorded, and can be replayed.

    A primitive must check its arguments before it changes anything, so that a refused call leaves
    the schedule as it was.
    """

    @functools.wraps(method)
    def recorded(receiver: Any, *args: Any, **kwargs: Any) -> Any:
        schedule = getattr(receiver, "schedule", receiver)
        trace: Trace = schedule.trace
        if trace.is_recording:  # another primitive is using this one
            return method(receiver, *args, **kwargs)
        trace.is_recording = True
        try:
            result = method(receiver, *args, **kwargs)
        except ScheduleError as error:
            owner = "s" if receiver is schedule else receiver.name
            call = call_text(method.__name__, args, kwargs, _name)
            raise ScheduleError(f"{owner}.{call}: {error}") from None
        finally:
            trace.is_recording = False
        named = {key: trace.encode(value) for key, value in kwargs.items()}
        trace.steps.append([method.__name__, trace.encode(receiver), trace.encode(args), named])
        return result

    recorded.is_primitive = True  # type: ignore[attr-defined]
    return cast(Method, recorded)


def call_text(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], show: Callable[[Any], str]
) -> str:
    """Returns a call as Python source. `show` gives the text of each argument."""

    def text(value: Any) -> str:
        return f"[{', '.join(map(text, value))}]" if type(value) in (list, tuple) else show(value)

    parts = [*map(text, args), *(f"{key}={text(value)}" for key, value in kwargs.items())]
    return f"{name}({', '.join(parts)})"


def _name(value: Any) -> str:
    return str(getattr(value, "name", None) or repr(value))


def _declared(name: str, digest: str, intrinsics: Sequence[Intrinsic]) -> Intrinsic:
    """Finds a step's intrinsic. The name is enough if it is unique, as a library may have moved."""
    named = [x for x in intrinsics if x.name == name]
    found = [x for x in named if x.digest == digest][:1] or named
    if len(found) != 1:
        raise ScheduleError(
            f"the trace uses an intrinsic named {name!r}, which is not built in.\n"
            "  Declare it, and pass it as in s.replay(steps, intrinsics=[...])."
        )
    return found[0]


class _StageLookup(Protocol):
    """What a trace needs of its schedule: `s[tensor]`."""

    def __getitem__(self, key: Tensor | Operation) -> object: ...


class Trace:
    """The primitives that were applied to one schedule. `steps` is ready for `json.dumps`."""

    def __init__(self, schedule: _StageLookup) -> None:
        self.steps: list[TraceStep] = []
        self.intrinsics: dict[str, Intrinsic] = {}  # the user's own that steps name, by digest
        self.is_recording = False
        self._schedule = schedule
        self._numbers: dict[object, dict[str, int]] = {}
        self._known: dict[str, list[Any]] = {"axis": [], "stage": []}

    def register(self, *things: object) -> None:
        """Assigns the next numbers to new stages and axes."""
        for thing in things:
            if thing not in self._numbers:
                kind = "axis" if isinstance(thing, Axis) else "stage"
                self._numbers[thing] = {kind: len(self._known[kind])}
                self._known[kind].append(thing)

    def encode(self, value: Any) -> Any:
        """Converts an argument of a primitive to plain data."""
        match value:
            case None | bool() | str():
                return value
            case numbers.Integral() | Const():
                return operator.index(value)
            case ThreadAxis():
                return {"thread": value.thread_tag}
            case Intrinsic() if catalog.is_built_in(value):
                return {"intrinsic": value.name}
            case Intrinsic():
                self.intrinsics.setdefault(value.digest, value)
                return {"intrinsic": value.name, "digest": value.digest}
            case list() | tuple():
                return [self.encode(item) for item in value]
            case Tensor() | Operation():
                position = value.value_index if isinstance(value, Tensor) else 0
                return {**self._numbers[self._schedule[value]], "output": position}
        return "schedule" if value is self._schedule else dict(self._numbers[value])

    def decode(self, value: Any, intrinsics: Sequence[Intrinsic] = ()) -> Any:
        """Converts the result of `encode` back to an object of this schedule."""
        match value:
            case list():
                return [self.decode(item, intrinsics) for item in value]
            case {"stage": int(stage), "output": int(position)}:
                return self._known["stage"][stage].tensors[position]
            case {"stage": int(stage)}:
                return self._known["stage"][stage]
            case {"axis": int(axis)}:
                return self._known["axis"][axis]
            case {"thread": str(tag)}:
                return thread_axis(tag)
            case {"intrinsic": str(name), "digest": str(digest)}:
                return _declared(name, digest, intrinsics)
            case {"intrinsic": str(name)}:
                return catalog.intrinsic(name)
        return value

    def calls(
        self, steps: Sequence[TraceStep], intrinsics: Sequence[Intrinsic] = ()
    ) -> Iterator[functools.partial[Any]]:
        """Yields a callable per step. Run each before taking the next, which may name its axes."""
        is_list = isinstance(intrinsics, list | tuple)
        if not (is_list and all(isinstance(x, Intrinsic) for x in intrinsics)):
            raise ScheduleError(f"expected a list of intrinsics, got {intrinsics!r}.")
        for number, step in enumerate(steps, 1):
            try:
                name, owner, args, kwargs = step
                receiver = self._schedule if owner == "schedule" else self.decode(owner)
                method = getattr(receiver, name)
                if not method.is_primitive:
                    raise AttributeError(name)
                named = {key: self.decode(value, intrinsics) for key, value in kwargs.items()}
                yield functools.partial(method, *self.decode(args, intrinsics), **named)
            except (ValueError, LookupError, TypeError, AttributeError):
                raise ScheduleError(
                    f"step {number} of the trace, {step!r}, does not fit this program."
                ) from None
