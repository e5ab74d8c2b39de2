"""The allow list: what a replayed function may use. Anything else keeps the function deferred.

Each entry's result depends only on its arguments, and it changes nothing but its arguments.
"""

from __future__ import annotations

import builtins
import cmath
import collections
import collections.abc
import dis
import functools
import inspect
import itertools
import math
import numbers
import operator
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

import loopwright.numpy as lnp
from loopwright.numpy._core.dispatch import OVERRIDES
from loopwright.numpy._core.ufunc import Ufunc
from loopwright.transforms import batching, control, custom, grad, jacobians

VALUES = frozenset((type(None), type(...), bool, int, float, complex, str, bytes, range))
"""The types that are deeply immutable."""

_BUILTINS = """
abs all any bin bool chr classmethod complex dict divmod enumerate filter float format frozenset hex
int issubclass iter len list map max min next object oct ord pow property range repr
reversed round set slice sorted staticmethod str sum super tuple zip NotImplemented
"""
_OF_NUMPY = """
dtype finfo iinfo errstate isscalar issubdtype promote_types generic number integer signedinteger
unsignedinteger inexact floating complexfloating r_ c_ s_ mgrid ogrid ndindex ndarray
"""
TRANSFORMS = {
    grad: "grad grad_and_loss value_and_grad vjp jvp stop_gradient",
    custom: "custom_derivative",
    batching: "vmap",
    jacobians: "jacfwd jacrev hessian",
    control: "scan fori_loop while_loop cond checkpoint",
}

# Most dunder names would let code escape the sandbox. So would frames, and writing files.
_SAFE_DUNDERS = {"__init__", "__post_init__", "__call__", "__setattr__", "__name__", "__len__"}
_UNSAFE_NAMES = {"gi_frame", "cr_frame", "ag_frame", "tofile", "dump"}
_UNSAFE_OPERATORS = {"attrgetter", "methodcaller", "is_", "is_not"}
_INSTRUCTIONS = {
    "IMPORT_NAME": "imports a module",
    "LOAD_BUILD_CLASS": "defines a class",
    "DELETE_GLOBAL": "deletes a name",
    "DELETE_ATTR": "deletes an attribute",
    "MATCH_SEQUENCE": "matches a pattern",
    "MATCH_MAPPING": "matches a pattern",
    "MATCH_CLASS": "matches a pattern",
}


def _public(module: ModuleType) -> Iterator[Any]:
    return (x for name, x in vars(module).items() if callable(x) and not name.startswith("_"))


@functools.cache
def _table() -> dict[int, tuple[Any, Any]]:
    """Maps the id of each allowed object to (that object, what a dry run gets for it)."""
    names = [*_OF_NUMPY.split(), *(np.dtype(code).type.__name__ for code in "?bhilqBHILQefd")]
    pairs = [(getattr(np, name), getattr(lnp, name)) for name in names]
    pairs += list(OVERRIDES.items())
    pure = [
        *(getattr(builtins, name) for name in _BUILTINS.split()),
        *(x for x in _public(builtins) if isinstance(x, type) and issubclass(x, Exception)),
        *(x for module in (math, cmath, itertools, numbers) for x in _public(module)),
        *(x for x in _public(operator) if x.__name__ not in _UNSAFE_OPERATORS),
        *_public(collections.abc),
        *(functools.reduce, functools.partial, collections.OrderedDict, SimpleNamespace),
        tuple.__new__,  # for a named tuple
        *(getattr(module, x) for module, own in TRANSFORMS.items() for x in own.split()),
        *(y for _, y in pairs),
    ]
    return {id(x): (x, y) for x, y in (*pairs, *zip(pure, pure, strict=True))}


def pure_version(x: Any) -> Any:
    """Returns what a dry run gets for `x`, or None if `x` is not allowed.

    A NumPy function is replaced by its override.
    """
    return _table().get(id(x), (None, None))[1]


def is_from_loopwright(x: Any) -> bool:
    module = getattr(x, "__module__", None) or type(x).__module__
    return str(module).startswith("loopwright")


def is_from_scipy(x: Any) -> bool:
    """Whether `x` is of `loopwright.scipy`, which is optional. All of it is pure, or falls back."""
    module = x.__globals__.get("__name__") if type(x) is FunctionType else type(x).__module__
    return str(module).startswith("loopwright.scipy.") or (type(x) is Ufunc and not is_listed(x))


def is_listed(x: Any) -> bool:
    return id(x) in _table()


def is_safe_name(name: str) -> bool:
    if name.startswith("__") and name.endswith("__"):
        return name in _SAFE_DUNDERS or name.startswith("__dataclass")
    return name not in _UNSAFE_NAMES


@functools.lru_cache(4096)
def find_blocker(code: CodeType) -> tuple[str, int] | None:
    """Returns (reason, line) for the first construct in `code` that a dry run cannot allow."""
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return "is asynchronous", code.co_firstlineno
    for instruction, following in itertools.pairwise(dis.get_instructions(code)):
        name, value, line = instruction.opname, instruction.argval, line_of(instruction, code)
        if name in _INSTRUCTIONS:
            return _INSTRUCTIONS[name], line
        # Whether an exception is raised may depend on data, which a dry run does not have.
        if name == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START":
            return "has a try statement", line_of(following, code)
        if following.opname == "IS_OP" and (name, value) != ("LOAD_CONST", None):
            return "uses `is`, which could tell a dry run from a real one", line
        if instruction.opcode in dis.hasname and not is_safe_name(value):
            return f"uses {value}", line
    inner = (find_blocker(x) for x in code.co_consts if isinstance(x, CodeType))
    return next(filter(None, inner), None)


def first_use(code: CodeType, name: str) -> int:
    """Returns the line on which `code` first loads the variable `name`."""
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if instruction.opname.startswith("LOAD") and name in (
            value if type(value) is tuple else [value]
        ):
            return line_of(instruction, code)
    return code.co_firstlineno


def line_of(instruction: dis.Instruction, code: CodeType) -> int:
    return (instruction.positions and instruction.positions.lineno) or code.co_firstlineno
