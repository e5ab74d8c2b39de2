"""What Python can tell of code, classes and modules without running them."""

from __future__ import annotations

import dis
import functools
import sys
import sysconfig
from types import CodeType, MemberDescriptorType
from typing import NamedTuple

from loopwright.ir.visit import postorder
from loopwright.numpy._jit.slots import Attribute

_LIBRARIES = tuple({sysconfig.get_path(x) for x in ("stdlib", "purelib", "platlib")})


class Names(NamedTuple):
    """What some code names, with that of the functions and classes that it defines."""

    all: frozenset[str]  # any of which may be an attribute
    globals: tuple[str, ...]  # in order
    imports: tuple[str, ...]


@functools.lru_cache(4096)
def names_in(code: CodeType) -> Names:
    codes = list(postorder([code], lambda x: [c for c in x.co_consts if isinstance(c, CodeType)]))
    uses = [(x.opname, x.argval) for own in codes for x in dis.get_instructions(own)]
    return Names(
        frozenset(name for own in codes for name in own.co_names),
        tuple(sorted({name for use, name in uses if "GLOBAL" in use or use == "LOAD_NAME"})),
        tuple(name for use, name in uses if use == "IMPORT_NAME"),
    )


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
