"""The proxy objects that a sandbox gives a function in place of the program's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

from loopwright.transforms.jit.replayed.guards import MISSING

# Python looks these up on the type, and so never asks `__getattribute__`.
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_PROTOCOLS = """
getattribute setattr delattr call bool len iter next reversed contains getitem setitem delitem hash
eq ne lt le gt ge neg pos abs invert index int float complex round trunc floor ceil repr str format
bytes enter exit instancecheck subclasscheck array dir
"""


class Opaque:
    """Replaces an object that is not allowed. It may be passed around, but any use ends the run."""

    __slots__ = ("touch",)


def _touch(self: Opaque, *_: object, **__: object) -> None:
    object.__getattribute__(self, "touch")()


for _name in (*_PROTOCOLS.split(), *(x + y for x in ("", "r", "i") for y in _OPERATORS.split())):
    setattr(Opaque, f"__{_name}__", _touch)


@dataclasses.dataclass(frozen=True)
class OpaqueMember:
    """An opaque class attribute. It might be a descriptor, so even reading it counts as a use."""

    opaque: Opaque

    def __get__(self, *_: object) -> None:
        _touch(self.opaque)

    __set__ = __get__


class Namespace(dict[str, Any]):
    """A dict of globals or attributes, whose entries are copied into the sandbox on first read."""

    load: Callable[[str], Any]

    def __missing__(self, name: str) -> Any:
        if (found := self.load(name)) is MISSING:
            raise KeyError(name)
        return found


def not_comparable(*_: object) -> NoReturn:
    raise TypeError("a copy does not compare or print as its original does")


class ModuleProxy:
    """Replaces a module or a `SimpleNamespace`. Its `__dict__` is a `Namespace`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)[name]
        except KeyError:
            raise AttributeError(name) from None

    __eq__ = __repr__ = not_comparable
