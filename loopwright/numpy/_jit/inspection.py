"""What Python can tell of code, classes and modules without running them."""

from __future__ import annotations

import dis
import functools
import sys
import sysconfig
from types import CodeType, MemberDescriptorType

from loopwright.numpy._jit.slots import Attribute

_LIBRARIES = tuple({sysconfig.get_path(x) for x in ("stdlib", "purelib", "platlib")})


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that code names, with those of the functions that it defines."""
    inner = (names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(4096)
def imports_in(code: CodeType) -> list[str]:
    return [x.argval for x in dis.get_instructions(code) if x.opname == "IMPORT_NAME"]


@functools.lru_cache(4096)
def fields_of(kind: type) -> list[Attribute]:
    """The attributes that a class keeps in `__slots__`."""
    return [
        Attribute(name)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    ]


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether a module is Python's, ours or an installed package's, and so not the user's own."""
    if module in sys.builtin_module_names or str(module).partition(".")[0] == "loopwright":
        return True
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module != "__main__" and path.startswith(_LIBRARIES)
