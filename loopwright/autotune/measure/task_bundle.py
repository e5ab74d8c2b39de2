"""The folder in which a task goes to the workers: its program, its inputs, and then its case."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from loopwright import nd
from loopwright.driver.case import Case
from loopwright.driver.inputs import Given
from loopwright.files import writing_temporaries
from loopwright.ir.program import Argument, Program
from loopwright.runtime import cuda

_PROGRAM, _INPUTS, _CASE = "program.json", "inputs.npz", "case.npz"


def write(folder: Path, program: Program, inputs: Given) -> None:
    with writing_temporaries():
        folder.mkdir()
        (folder / _PROGRAM).write_text(program.to_json())
        np.savez(folder / _INPUTS, **numbered(program, inputs))


def numbered(program: Program, inputs: Given) -> dict[str, Any]:
    """The inputs by position, which still names them in a copy of the program."""
    given = ((n, x) for n, x in enumerate(_keys(program)) if x in inputs)
    return {str(n): np.asarray(inputs[x], x.type.numpy) for n, x in given}


def named(program: Program, arrays: Mapping[str, Any]) -> Given:
    keys = _keys(program)
    return {keys[int(n)]: array.view(keys[int(n)].type.numpy) for n, array in arrays.items()}


class Parcel:
    """A worker's view of the folder."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self.program = Program.from_json((self._folder / _PROGRAM).read_text())

    def evaluate(self, seed: int) -> None:
        with np.load(self._folder / _INPUTS) as saved:
            inputs = named(self.program, saved)
        case = Case.of(self.program, inputs, seed)
        with writing_temporaries():
            case.save(self._folder / _CASE)

    @cached_property
    def case(self) -> Case:
        return Case.load(self.program, self._folder / _CASE)

    @cached_property
    def on_gpu(self) -> list[Any]:
        """The arguments of the case, copied once for all timings."""
        return [
            nd.array(x, cuda()) if isinstance(x, np.ndarray) else x for x in self.case.arguments
        ]

    def outputs_on_gpu(self) -> list[tuple[nd.NDArray, Any]]:
        """Each output there, with the case's array that it is a copy of."""
        return [(self.on_gpu[n], self.case.arguments[n]) for n in self.case.outputs]


def _keys(program: Program) -> list[Argument]:
    return [*program.args, *program.sizes]
