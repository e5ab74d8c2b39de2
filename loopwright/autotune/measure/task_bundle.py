"""Carries a task to the processes that measure it: its program, its inputs and its test case."""

from __future__ import annotations

import math
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from loopwright import nd
from loopwright.driver.case import Case
from loopwright.driver.inputs import Given, argument_keys
from loopwright.files import writing_temporaries
from loopwright.ir.program import Program
from loopwright.runtime import cuda


@dataclass(eq=False)
class TaskBundle:
    """What an executor needs to know about a task. It can be pickled, apart from `best`."""

    program: Program
    inputs: Given
    best: float = math.inf  # the shortest time so far in seconds, from which timeouts follow

    def __reduce__(self) -> tuple[Any, ...]:
        keys = enumerate(argument_keys(self.program))
        inputs = {n: self.inputs[x] for n, x in keys if x in self.inputs}
        return _unpickled, (self.program.to_json(), inputs)


def _unpickled(text: str, inputs: Mapping[int, Any]) -> TaskBundle:
    keys = argument_keys(program := Program.from_json(text))
    return TaskBundle(program, {keys[n]: value for n, value in inputs.items()})


def save(value: object, path: str) -> None:
    """Pickles `value` into a file of the pool's private folder."""
    with writing_temporaries(), Path(path).open("wb") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)


class SavedBundle:
    """A task bundle as a worker reads it from its file."""

    def __init__(self, path: str) -> None:
        self._task: TaskBundle = pickle.loads(Path(path).read_bytes())
        self.program, self._case_path = self._task.program, f"{path}.case"

    def evaluate(self, seed: int) -> None:
        """Computes the reference outputs, and saves the test case for all workers to load."""
        case = Case.of(self.program, self._task.inputs, seed)
        save((case.inputs, case.outputs), self._case_path)

    @cached_property
    def case(self) -> Case:
        return Case(self.program, *pickle.loads(Path(self._case_path).read_bytes()))

    @cached_property
    def on_gpu(self) -> list[Any]:
        """The test case's arguments, copied to the GPU once for all timings."""
        arguments = self.case.arguments
        return [nd.array(x, cuda()) if isinstance(x, np.ndarray) else x for x in arguments]
