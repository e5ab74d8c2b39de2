"""The options of `Config.define_annotate`: what to do with each of some loops, as in AutoTVM."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from loopwright.errors import LoopwrightError
from loopwright.ir.expr import Axis, as_int
from loopwright.ir.tensor import Tensor
from loopwright.schedule import Schedule
from loopwright.schedule.primitives.threads import thread_axis

_MARKS = ("none", "unroll", "vec")
_LEVELS = {
    "bind_gpu": ("blockIdx.{}", "threadIdx.{}"),
    "bind_gpu_virtual": ("blockIdx.{}", "vthread", "threadIdx.{}"),
}


@dataclass(frozen=True)
class Annotate:
    """An option of `define_annotate`."""

    anns: list[str] | list[int]  # a mark for each loop or, for "locate_cache", positions of loops
    count: int  # the number of loops

    def apply(
        self,
        schedule: Schedule,
        tensor: Tensor,
        axes: Sequence[Axis],
        axis_lens: Sequence[int] | None = None,
        max_unroll: int | None = None,
        vec_size: Collection[int] | None = None,
        cfg: object = None,
        source: Sequence[Sequence[Tensor]] | None = None,
    ) -> list[Axis]:
        """Annotates `axes`, and returns them. A fused loop takes the place of its inner part.

        It raises, and so a search drops the configuration, if a loop to unroll is longer than
        `max_unroll`, or the length of one to vectorize is not in `vec_size`. `axis_lens` overrides
        the loops' own lengths, and `cfg` is ignored. For "locate_cache", `source` lists the tensors
        to compute at each anchor.
        """
        stage, loops = schedule[tensor], list(axes)
        lengths = [as_int(x.extent) for x in loops] if axis_lens is None else axis_lens
        if not len(loops) == len(lengths) == self.count:
            raise LoopwrightError(
                f"this annotation is of {self.count} axes, got {len(loops)}"
                + f" and {len(lengths)} lengths" * (axis_lens is not None)
                + "."
            )
        anchors = [x for x in self.anns if isinstance(x, int)]
        if len(anchors) != len(source or ()):
            raise LoopwrightError(
                f"source= needs a list of tensors for each of {len(anchors)} anchors, "
                f"got {len(source or ())}. Only the policy locate_cache has anchors."
            )
        for n, mark in enumerate(self.anns):
            if isinstance(mark, int):
                for producer in (source or ())[n]:
                    schedule[producer].compute_at(stage, loops[mark])
            elif mark == "unroll":
                if max_unroll and (lengths[n] or 0) > max_unroll:
                    raise LoopwrightError(
                        f"{loops[n].name} has {lengths[n]} iterations, "
                        f"and max_unroll is {max_unroll}."
                    )
                stage.unroll(loops[n])
            elif mark == "vec":
                if vec_size and lengths[n] not in vec_size:
                    raise LoopwrightError(
                        f"{loops[n].name} has {lengths[n]} iterations, and vec_size is {vec_size}."
                    )
                stage.vectorize(loops[n])
            elif mark == "fuse":
                loops[n + 1] = stage.fuse(loops[n], loops[n + 1])
            elif mark != "none":
                stage.bind(loops[n], thread_axis(mark))
        return loops

    def __str__(self) -> str:
        return str(self.anns)

    @property
    def numbers(self) -> Sequence[float]:
        return [
            x if isinstance(x, int) else _MARKS.index(x) if x in _MARKS else 0 for x in self.anns
        ]


def annotations_of(name: str, count: int, policy: str, anchors: int) -> Iterator[Annotate]:
    """Returns each option that `policy` allows for `count` loops. `name` is the knob's."""
    if policy in _LEVELS:
        return iter([Annotate(_bindings(name, count, _LEVELS[policy]), count)])
    if policy == "locate_cache":
        if not (isinstance(anchors, int) and 1 <= anchors <= count):
            raise LoopwrightError(
                f"num_anchor of {name} must be from 1 to {count}, got {anchors!r}."
            )
        return (Annotate(list(x), count) for x in itertools.combinations(range(count), anchors))
    marks = dict.fromkeys(str(policy).replace("try", "none").split("_"))
    if not set(marks) <= set(_MARKS):
        raise LoopwrightError(
            f"the policy of {name} must be try_unroll, try_vec, try_unroll_vec, unroll, vec, none, "
            f"bind_gpu, bind_gpu_virtual or locate_cache, got {policy!r}."
        )
    choices = itertools.product(marks, repeat=count)
    return (Annotate(list(x), count) for x in choices if x.count("vec") <= 1)


def _bindings(name: str, count: int, levels: Sequence[str]) -> list[str]:
    """Gives each level as many dimensions as there are loops for, and fuses any loops before."""
    if not (rank := min(count // len(levels), 3)):
        raise LoopwrightError(f"{name} needs at least {len(levels)} axes to bind, got {count}.")
    tags = [level.format(x) for level in levels for x in "zyx"[-rank:]]
    return ["fuse"] * (count - len(tags)) + tags
