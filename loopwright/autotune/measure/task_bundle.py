"""Carries a task to the processes that measure it: its program, its inputs and its test case."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from loopwright import nd
from loopwright.driver.case import Case
from loopwright.driver.inputs import Given
from loopwright.files import writing_temporaries
from loopwright.ir.program import Program
from loopwright.runtime import cuda

_PROGRAM, _INPUTS, _CASE = "program.json", "inputs.npz", "case.npz"


@dataclass(eq=False)
class TaskBundle:
    """What an executor needs to know about a task."""

    program: Program
    inputs: Given
    best: float = math.inf  # the shortest time so far in seconds, from which timeouts follow

    def serialize(self) -> tuple[str, dict[str, Any]]:
        """Returns the program as JSON, and the inputs by position among its arguments and sizes."""
        keys = enumerate((*self.program.args, *self.program.sizes))
        given = ((n, x) for n, x in keys if x in self.inputs)
        arrays = {str(n): np.asarray(self.inputs[x], x.type.numpy) for n, x in given}
        return self.program.to_json(), arrays

    @staticmethod
    def deserialize(program: Program, arrays: Mapping[str, Any]) -> TaskBundle:
        keys = (*program.args, *program.sizes)
        inputs = {keys[int(n)]: array.view(keys[int(n)].type.numpy) for n, array in arrays.items()}
        return TaskBundle(program, inputs)

    def save(self, folder: Path) -> None:
        text, arrays = self.serialize()
        with writing_temporaries():
            folder.mkdir()
            (folder / _PROGRAM).write_text(text)
            np.savez(folder / _INPUTS, **arrays)


class SavedBundle:
    """A task bundle as a worker reads it from its folder."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self.program = Program.from_json((self._folder / _PROGRAM).read_text())

    def evaluate(self, seed: int) -> None:
        """Computes the reference outputs, and saves the test case for all workers to load."""
        with np.load(self._folder / _INPUTS) as arrays:
            case = Case.of(self.program, TaskBundle.deserialize(self.program, arrays).inputs, seed)
        with writing_temporaries():
            case.save(self._folder / _CASE)

    @cached_property
    def case(self) -> Case:
        return Case.load(self.program, self._folder / _CASE)

    @cached_property
    def on_gpu(self) -> list[Any]:
        """The test case's arguments, copied to the GPU once for all timings."""
        arguments = self.case.arguments
        return [nd.array(x, cuda()) if isinstance(x, np.ndarray) else x for x in arguments]
