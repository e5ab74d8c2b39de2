"""The parts of TVM's API that Loopwright lacks, and the error that names what to use instead."""

from typing import NoReturn

from loopwright.errors import LoopwrightError

_TUNE = "Use autotune.tune, which takes the tensors."
_ADVICE = {
    "topi": "Use loopwright.ops, and lw.compile for a schedule.",
    **dict.fromkeys(("auto_scheduler", "autotvm", "autotune.task"), _TUNE),
    "rpc": "Export a library, and run it on the other machine.",
    "tir.ir_builder": "Use te.scan or te.scatter, or write the loops as text for ir.parse.",
    "tir.call_packed": 'Name a C function, as in te.extern(shape, [A, B], "f", library=...).',
    "tir.call_llvm_pure_intrin": "Give the LLVM intrinsic's name to te.decl_tensor_intrin.",
    "tir.decl_buffer": "Pass the tensors themselves: a call takes arrays of any layout.",
}


def raise_missing(module: str, name: str) -> NoReturn:
    """Raises the error for an attribute that `module` lacks. A module's `__getattr__` calls this.

    Define `__getattr__` under `if not TYPE_CHECKING`, or type checkers accept any misspelt name.
    """
    if (path := f"{module}.{name}".removeprefix("loopwright.")) in _ADVICE:
        raise LoopwrightError(f"Loopwright does not offer {path}. {_ADVICE[path]}")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
