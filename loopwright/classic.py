"""The spellings that exist only so that programs written for classic TVM run.

Modules such as `loopwright.tir` have no file: they are made from the table here. Importing this
module imports no compiler, since a misspelt name anywhere in the package comes here too.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright import _classic_names
from loopwright.errors import LoopwrightError
from loopwright.files import temporary_folder, write_atomically, writing_temporaries

if TYPE_CHECKING:
    from loopwright.schedule import Schedule

__all__: list[str] = []


def _inline_injective(schedule: Schedule) -> None:
    """Inlines every stage that is no reduction and no output."""
    from loopwright.ir.tensor import Compute

    kept = {*schedule.output_stages, *schedule.updates}
    for stage in schedule.stages:
        if isinstance(stage.op, Compute) and stage.op.reduction is None and stage not in kept:
            stage.compute_inline()


def _assert_allclose(actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7) -> None:
    """As NumPy's, with an absolute tolerance by default, and with shapes that must be equal."""
    np.testing.assert_equal(np.shape(actual), np.shape(desired))
    np.testing.assert_allclose(np.asarray(actual), np.asarray(desired), rtol, atol)


def _convert(value: Any) -> Any:
    """A number as an expression, and a list as a list of such. Anything else stays as it is."""
    from loopwright.ir import arith

    if isinstance(value, list | tuple):
        return list(map(_convert, value))
    return arith.convert(value) if arith.is_operand(value) else value


def _create_shared(
    output: str | os.PathLike[str],
    objects: Sequence[str | os.PathLike[str]] | str,
    options: Sequence[str] | None = None,
    cc: str | None = None,
) -> None:
    """Links object files, such as those of `module.save`, into a shared library."""
    from loopwright.codegen import link

    paths = [
        str(Path(x).absolute())
        for x in ([objects] if isinstance(objects, str | os.PathLike) else objects)
    ]
    with temporary_folder() as folder:
        library = folder / "output"
        link.link_shared(library, [*paths, *(options or ())], link.compiler(cc), Path.cwd())
        write_atomically(Path(output), library.read_bytes(), 0o777)


class _TemporaryFolder:
    """A folder that goes when this object does."""

    def __init__(self) -> None:
        with writing_temporaries():
            self.temp_dir = tempfile.mkdtemp(prefix="loopwright-")
        self.path = Path(self.temp_dir)
        self.remove = weakref.finalize(self, shutil.rmtree, self.temp_dir, ignore_errors=True)

    def relpath(self, name: str) -> str:
        return str(self.path / name)

    def listdir(self) -> list[str]:
        return sorted(path.name for path in self.path.iterdir())


_IN_TE_AND_TIR = """
    abs all any ceil comm_reducer const cos erf exp expm1 floor floordiv floormod fmod if_then_else
    isnan log log10 log1p log2 max max_value min min_value popcount power reinterpret round rsqrt
    sigmoid sin sqrt sum tanh trunc truncdiv
"""
_RENAMED = {
    "indexdiv": "te.floordiv",
    "indexmod": "te.floormod",
    "truncmod": "te.fmod",
    "nearbyint": "te.round",
}

# Each name is given its value, or the place of a value that has another name.
_NAMES: dict[str, dict[str, str | Callable[..., Any]]] = {
    "": {"TVMError": "errors.LoopwrightError", "gpu": "runtime.cuda"},
    "te": {**_RENAMED, "size_var": "te.var"},
    "te.schedule": {
        "AutoInlineInjective": _inline_injective,
        **{name: f"te.{name}" for name in ("Schedule", "Stage", "create_schedule")},
    },
    "tir": {
        **{name: f"te.{name}" for name in _IN_TE_AND_TIR.split()},
        **_RENAMED,
        **dict.fromkeys(("call_extern", "call_pure_extern"), "te.call_extern"),
        "Select": "te.if_then_else",
    },
    "runtime": {"convert": _convert, "const": "te.const"},
    "testing": {"assert_allclose": _assert_allclose},
    "contrib": {},
    "contrib.utils": {"tempdir": _TemporaryFolder},
    "contrib.cc": {"create_shared": _create_shared},
}

_TUNE = "Use autotune.tune, which takes the tensors."
_NOT_OFFERED = {
    "topi": "Use loopwright.ops, and lw.compile for a schedule.",
    **dict.fromkeys(("auto_scheduler", "autotvm", "autotune.task"), _TUNE),
    "rpc": "Export a library, and run it on the other machine.",
    "te.extern": "Call a C function on elements with te.call_extern, or use te.scan or te.scatter.",
    "te.decl_tensor_intrin": "Tensorize with te.wmma(), or vectorize and unroll the tile.",
    "tir.ir_builder": "Use te.scan or te.scatter, or write the loops as text for ir.parse.",
    "tir.decl_buffer": "Pass the tensors themselves: a call takes arrays of any layout.",
}


def look_up(module: str, name: str) -> Any:
    """The value of `module.name`, where the module itself has no such name."""
    path = f"{module}.{name}".removeprefix("loopwright.")
    _require_offered(path)
    if path in _NAMES:
        return import_module(f"loopwright.{path}")
    value = _NAMES.get(path.rpartition(".")[0], {}).get(name)
    if value is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    if not isinstance(value, str):
        return value
    home, _, other = value.rpartition(".")
    return getattr(import_module(f"loopwright.{home}"), other)


def find_spec(module: str) -> ModuleSpec | None:
    """How to import a module that has no file, if it is one of those here."""
    path = module.removeprefix("loopwright.")
    _require_offered(path)
    return ModuleSpec(module, _Loader(), is_package=True) if path in _NAMES else None


class _Loader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _classic_names(module.__name__)


def _require_offered(path: str) -> None:
    if path in _NOT_OFFERED:
        raise LoopwrightError(f"Loopwright does not offer {path}. {_NOT_OFFERED[path]}")
