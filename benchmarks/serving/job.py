"""What a row of the serving table is."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    """A model, and the calls that make one round of work for it."""

    name: str
    # Maps a contender to `load(model, threads)`, which returns `run`. The first is the reference.
    contenders: dict[str, Callable]
    # Returns what `load` takes: a path or a module. It is not timed.
    model: Callable
    # Returns `play(run)`, which makes the calls of a round and returns the arrays to check.
    round: Callable
    # For text generation: like `round`, but it stops after the prompt.
    prompt: Callable | None = None
    # Of the largest error in an array, relative to the array's largest value.
    tolerance: float = 1e-4
    # For a quantised model: returns the float one. Results are then checked by their error against
    # it, and not by `tolerance`, since runtimes round and saturate differently.
    float_model: Callable | None = None


def rotation(make_inputs, sizes):
    """A round that calls the model once at each of `sizes`."""

    def start():
        inputs = [make_inputs(*size) for size in sizes]
        return lambda run: [array for x in inputs for array in run(x)]

    return start
