"""`Config`: the knobs that a template defines, and their values in one run of the template."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loopwright.autotune.analysis.loops import split
from loopwright.autotune.search.annotations import Annotate, annotations_of
from loopwright.errors import LoopwrightError
from loopwright.ir.expr import Axis, as_int
from loopwright.ir.tensor import Tensor
from loopwright.schedule import Schedule

_MOST_OPTIONS = 200_000  # of one knob


@dataclass(frozen=True)
class Knob:
    """An option of `define_knob`. The log stores its text, and the model sees its `numbers`."""

    val: Any
    position: int

    def __str__(self) -> str:
        """Returns the value's `repr`, or "#position" if the `repr` holds a memory address."""
        return f"#{self.position}" if " at 0x" in repr(self.val) else repr(self.val)

    @property
    def numbers(self) -> Sequence[float]:
        is_number = isinstance(self.val, int | float) and abs(self.val) < 1e30
        return [self.val if is_number else 0]


@dataclass(frozen=True)
class Split:
    """An option of `define_split`."""

    size: list[int]  # the extent of each part, outermost first

    def apply(self, schedule: Schedule, tensor: Tensor, axis: Axis) -> list[Axis]:
        """Splits `axis`, and returns the parts, outermost first."""
        return split(schedule[tensor], axis, self.size[1:])

    def __str__(self) -> str:
        return str(self.size)

    @property
    def numbers(self) -> Sequence[float]:
        return self.size


@dataclass(frozen=True)
class Reorder:
    """An option of `define_reorder`."""

    perm: list[int]

    def apply(self, schedule: Schedule, tensor: Tensor, axes: Sequence[Axis]) -> list[Axis]:
        """Puts `axes` in this order, and returns them in it."""
        if len(axes) != len(self.perm):
            raise LoopwrightError(f"this order is of {len(self.perm)} axes, got {len(axes)}.")
        ordered = [axes[n] for n in self.perm]
        schedule[tensor].reorder(*ordered)
        return ordered

    def __str__(self) -> str:
        return str(self.perm)

    @property
    def numbers(self) -> Sequence[float]:
        return self.perm


Option = Knob | Split | Reorder | Annotate


class Config:
    """The knobs of one run of a template, as `get_config` returns them.

    `cfg[name]` is the value of a knob. A knob that no record or search has set has its first
    option.
    """

    def __init__(self, chosen: Mapping[str, str] | None = None) -> None:
        self.is_fallback = chosen is None
        """Whether the knobs have their defaults, as there is no record and no search."""
        self.options: dict[str, list[Option]] = {}
        self._chosen = chosen or {}
        self._values: dict[str, Option] = {}

    def define_knob(self, name: str, candidates: Sequence[Any]) -> None:
        """Defines a knob whose value, `cfg[name].val`, is one of `candidates`."""
        self._define(name, map(Knob, candidates, itertools.count()))

    def define_split(
        self,
        name: str,
        axis: Axis | int,
        policy: str = "factors",
        *,
        num_outputs: int = 2,
        max_factor: float = math.inf,
        filter: Callable[[Split], bool] = lambda _: True,
        candidate: Sequence[Sequence[int]] = (),
    ) -> list[object]:
        """Defines a knob that splits a loop, given as an axis or a length, into `num_outputs`.

        The `policy` says what the inner extents are: divisors of the length ("factors"), powers of
        two ("power2"), either ("verbose"), or the lists in `candidate` ("candidate"). Returns a
        token for each part, to give to `define_reorder` or `define_annotate`.
        """
        length = as_int(axis.extent) if isinstance(axis, Axis) else axis
        length = int(length) if isinstance(length, numbers.Integral) else length
        if not isinstance(length, int) or not isinstance(num_outputs, int) or num_outputs < 1:
            raise LoopwrightError(
                f"{name} needs an axis of constant extent, and at least one part."
            )
        if policy == "candidate" or candidate:
            inner: Iterator[Sequence[int]] = (sizes[1:] for sizes in candidate)
        elif policy in ("factors", "power2", "verbose"):
            inner = _parts(max(length, 1), num_outputs - 1, policy, max_factor)
        else:
            raise LoopwrightError(
                f"the policy of {name} must be factors, power2, verbose or candidate."
            )
        splits = (Split([-(-length // math.prod(sizes)), *sizes]) for sizes in inner)
        self._define(name, (x for x in splits if filter(x)))
        return [object() for _ in range(num_outputs)]

    def define_reorder(
        self,
        name: str,
        axes: Sequence[Any],
        policy: str = "all",
        *,
        candidate: Sequence[Sequence[Any]] = (),
    ) -> None:
        """Defines a knob that orders loops: in "all" ways, the "identity", or each "candidate"."""
        positions = {id(axis): n for n, axis in enumerate(axes)}
        if policy == "candidate" and all(id(x) in positions for order in candidate for x in order):
            self._define(name, (Reorder([positions[id(x)] for x in order]) for order in candidate))
        elif policy in ("all", "identity"):
            orders = itertools.permutations(range(len(axes)))
            count = None if policy == "all" else 1
            self._define(name, (Reorder(list(x)) for x in itertools.islice(orders, count)))
        else:
            raise LoopwrightError(
                f"the policy of {name} must be all, identity, or candidate with orders of its axes."
            )

    def define_annotate(
        self, name: str, axes: Sequence[Any], policy: str, *, num_anchor: int = 1
    ) -> None:
        """Defines a knob that says what to do with each of `axes`. Only their number matters here.

        With the policy "try_unroll", "try_vec" or "try_unroll_vec", each loop may be unrolled or
        vectorized, or be left alone unless "try_" is left out. At most one is vectorized.
        "bind_gpu" and "bind_gpu_virtual" bind the loops to blocks and threads. "locate_cache" picks
        `num_anchor` of them, at which to compute other stages.
        """
        self._define(name, annotations_of(name, len(axes), policy, num_anchor))

    def add_flop(self, count: float) -> None:
        """Does nothing. AutoTVM templates call it, but the count comes from the definition."""

    @staticmethod
    def axis(axis: Any) -> Any:
        """Returns the axis or the length unchanged. AutoTVM templates call it."""
        return axis

    reduce_axis = axis

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise LoopwrightError(
                f"no knob is named {name!r}. There is: {', '.join(self._values) or 'none'}."
            )
        return self._values[name]

    @property
    def values(self) -> dict[str, str]:
        """The knobs that are defined so far, each with its value as text."""
        return {name: str(value) for name, value in self._values.items()}

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value}' for name, value in self._values.items())})"

    def _define(self, name: str, options: Iterator[Option]) -> None:
        listed = self.options[name] = list(itertools.islice(options, _MOST_OPTIONS + 1))
        if not 0 < len(listed) <= _MOST_OPTIONS:
            raise LoopwrightError(f"the knob {name} must have from 1 to {_MOST_OPTIONS:,} options.")
        wanted = self._chosen.get(name)
        self._values[name] = next((x for x in listed if str(x) == wanted), listed[0])


def _parts(length: int, count: int, policy: str, largest: float) -> Iterator[Sequence[int]]:
    """Yields each tuple of `count` inner extents that `policy` allows for a loop of `length`."""
    if not count:
        yield ()
        return
    small = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
    factors = {*small, *(length // n for n in small)} if policy != "power2" else set()
    powers = {1 << n for n in range(length.bit_length())} if policy != "factors" else set()
    for size in sorted(n for n in factors | powers if n <= largest):
        yield from ((*rest, size) for rest in _parts(length // size, count - 1, policy, largest))
