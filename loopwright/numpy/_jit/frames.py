"""All that a call can see: its arguments, and what the function's code names.

That is found by a walk from the arguments and the function, through globals, closures, lists, dicts
and the attributes of the user's own objects. The arrays on the way are the *leaves*, which become
the inputs of a trace. Everything else makes the key under which the trace is kept.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from loopwright.numpy._arrays import NUMBERS, BaseArray
from loopwright.numpy._jit.trace import is_supported

MISSING: Any = type("Missing", (), {})()
_LONGEST = 1000  # items of a list or a dict that is not an argument; past that it is not walked
_DEEPEST = 50
_PLAIN = (type(None), str, bytes, complex, range, type(...))
_LIBRARIES = tuple({sysconfig.get_path(x) for x in ("stdlib", "purelib", "platlib")})

Slot = tuple[Any, Any]
"""A place that can be written: a list, a dict or a closure's cell, and a key."""


class Habits:
    """What a function has shown of itself, over its calls so far."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # of attributes, in any code that it reaches
        self.varying: set[int] = set()  # the positions, among its numbers, of those that are traced
        self.ignored: dict[Hashable, object] = {}  # its own logs and counters, by `identity`
        self.methods: dict[type, list[Any]] = {}

    def learn(self, names: frozenset[str]) -> bool:
        if is_new := not names <= self.names:
            self.names |= names
            self.methods = {}
        return is_new


def identity(slot: Slot) -> Hashable:
    return id(slot[0]), slot[1]


def read(slot: Slot) -> Any:
    holder, key = slot
    try:
        return holder.cell_contents if type(holder) is CellType else holder[key]
    except (ValueError, LookupError):
        return MISSING


def write(slot: Slot, value: Any) -> None:
    holder, key = slot
    if type(holder) is CellType:
        holder.cell_contents = value
    elif value is MISSING:
        holder.pop(key, None)
    else:
        holder[key] = value


class Frame:
    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any], habits: Habits) -> None:
        self._habits, self._is_stale = habits, True
        self.arguments = [args, kwargs]
        while self._is_stale:  # new code may name attributes of objects that were walked before it
            self._is_stale = False
            self.slots: list[Slot] = []
            self.holders: list[Any] = []  # the lists and dicts, which may grow
            self.leaves: list[Any] = []
            self.numbers: list[Any] = []
            self.number_slots: dict[int, list[int]] = {}  # the positions of the numbers in each
            self.traced_numbers: dict[int, dict[int, int]] = {}  # by slot: their leaves, by turn
            self.kept: list[Any] = []  # the objects whose identity is in the key
            self._key: list[Any] = []
            self._seen: dict[int, int] = {}
            self._slot, self._is_argument = 0, True
            self._visit(self.arguments, 0)
            self._is_argument = False
            self._visit(function, 0)
        self.key = tuple(self._key), tuple(map(repr, self.numbers))

    def _visit_slots(self, holder: Any, keys: Any, depth: int) -> None:
        outer, ignored = self._slot, self._habits.ignored
        for key in keys:
            if not ignored or (id(holder), key) not in ignored:
                self._slot = len(self.slots)
                self.slots.append(slot := (holder, key))
                self._visit(read(slot), depth + 1)
        self._slot = outer

    def _visit(self, x: Any, depth: int) -> None:
        kind, key = type(x), self._key
        if kind in NUMBERS:
            self._visit_number(x)
        elif kind in _PLAIN or x is MISSING:
            key.append(x)
        elif isinstance(x, tuple) and depth < _DEEPEST and self._is_short(x):
            key += kind, len(x)
            for item in x:
                self._visit(item, depth + 1)
        elif (earlier := self._seen.get(id(x))) is not None:
            key += MISSING, earlier
        else:
            self._seen[id(x)] = len(self._seen)
            if is_array(x):
                key += x.shape, x.dtype, isinstance(x, np.generic)
                self.leaves.append(x)
            elif depth >= _DEEPEST or not self._visit_parts(x, depth):
                self.kept.append(x)
                key.append(repr(x) if isinstance(x, slice | set | np.generic) else id(x))

    def _visit_number(self, x: Any) -> None:
        """A float among the arguments is an input. Any other number is, once it has varied."""
        turns = self.number_slots.setdefault(self._slot, [])
        is_traced = (type(x) is float and self._is_argument) or (
            len(self.numbers) in self._habits.varying and type(x) is not bool and abs(x) < 2**53
        )
        if is_traced:
            self.traced_numbers.setdefault(self._slot, {})[len(turns)] = len(self.leaves)
            self.leaves.append(x)
        turns.append(len(self.numbers))
        self._key.append(type(x))
        self.numbers.append(None if is_traced else x)

    def _visit_parts(self, x: Any, depth: int) -> bool:
        """Returns whether its parts say all there is to know of `x`."""
        kind, habits = type(x), self._habits
        if isinstance(x, list | dict):
            if id(x) in habits.ignored or not self._is_short(x):
                return False
            self._key += kind, tuple(x) if isinstance(x, dict) else len(x)
            self.holders.append(x)
            self._visit_slots(x, list(x) if isinstance(x, dict) else range(len(x)), depth)
            return True
        if kind is FunctionType:
            return self._visit_function(x, depth)
        if kind in (MethodType, functools.partial):
            is_method = kind is MethodType
            self._visit(x.__func__ if is_method else x.func, depth + 1)
            self._visit(x.__self__ if is_method else x.keywords, depth + 1)
            self.kept += () if is_method else x.args
            self._key += () if is_method else map(id, x.args)
            return True
        owner = (
            x.__name__ if kind is ModuleType else (x if isinstance(x, type) else kind).__module__
        )
        attributes = getattr(x, "__dict__", None)
        if type(attributes) is dict and "__wrapped__" in attributes:
            self._visit(attributes["__wrapped__"], depth + 1)
        elif type(attributes) is dict and not (_is_library(owner) and owner not in _BAGS):
            is_record = dataclasses.is_dataclass(kind)
            names = [name for name in attributes if is_record or name in habits.names]
            self._key += kind, *names
            self.holders += [attributes] * (kind is not ModuleType)
            self._visit_slots(attributes, names, depth)
            for member in self._members(kind):
                self._visit_member(member, depth)
            return is_record
        elif isinstance(x, type) and not _is_library(owner):
            for member in self._members(x):
                self._visit_member(member, depth)
        return False

    def _visit_function(self, function: Any, depth: int) -> bool:
        code, variables = function.__code__, function.__globals__
        self._key.append(code)
        if not _is_library(variables.get("__name__")):
            self._is_stale |= self._habits.learn(names := _names(code))
            self._visit_slots(variables, sorted(names & variables.keys()), depth)
            self._visit_member((function.__defaults__, function.__kwdefaults__), depth)
        elif not function.__closure__:
            return False
        for cell in function.__closure__ or ():
            self._visit_slots(cell, [None], depth)
        return True

    def _visit_member(self, x: Any, depth: int) -> None:
        """For what has no slot to take a stand-in, such as a default or a class's attribute."""
        if type(x) in (tuple, dict):
            for item in x.values() if type(x) is dict else x:
                self._visit_member(item, depth)
        elif type(x) in NUMBERS:
            self._key.append(repr(x))
        elif is_array(x):
            self.kept.append(x)
            self._key.append(id(x))
        else:
            self._visit(x, depth + 1)

    def _members(self, kind: type) -> Iterator[Any]:
        """The methods and other attributes of a class that the code may reach."""
        if kind not in self._habits.methods:
            self._habits.methods[kind] = [
                (base, name)
                for base in kind.__mro__
                if not _is_library(base.__module__)
                for name, member in vars(base).items()
                if name in self._habits.names
                or (name.startswith("__") and type(member) is FunctionType and name not in _UNUSED)
            ]
        for base, name in self._habits.methods[kind]:
            member = vars(base).get(name)
            yield member.fget if type(member) is property else getattr(member, "__func__", member)

    def _is_short(self, x: Any) -> bool:
        return self._is_argument or len(x) <= _LONGEST


_BAGS = ("argparse", "types")  # whose namespaces hold users' settings
_UNUSED = ("__init__", "__repr__", "__eq__")


def is_array(x: Any) -> bool:
    is_ours = issubclass(type(x), BaseArray)
    return (is_ours or type(x) is np.ndarray or isinstance(x, np.generic)) and is_supported(x.dtype)


def through_tuples(function: Callable[[Any], Any], x: Any) -> Any:
    """`function` of each item, as the walk meets them. A tuple with no new item stays itself."""
    if not isinstance(x, tuple):
        return function(x)
    items = [through_tuples(function, item) for item in x]
    is_same = all(new is old for new, old in zip(items, x, strict=True))
    return x if is_same else getattr(type(x), "_make", type(x))(items)


@functools.lru_cache(4096)
def _names(code: CodeType) -> frozenset[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.cache
def _is_library(module: str | None) -> bool:
    if module in sys.builtin_module_names or str(module).partition(".")[0] == "loopwright":
        return True
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module != "__main__" and path.startswith(_LIBRARIES)
