"""All that a call can see: its arguments, and what the function's code names.

That is found by a walk from the arguments and the function, through globals, closures, lists, dicts
and the attributes of the user's own objects. The arrays on the way are the *leaves*, which become
the inputs of a trace. Everything else makes the key under which the trace is kept.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Hashable
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from loopwright.numpy._arrays import NUMBERS, BaseArray, peek
from loopwright.numpy._derivatives import CustomFunction
from loopwright.numpy._jit import tallies
from loopwright.numpy._jit.inspection import fields_of, is_library, names_in
from loopwright.numpy._jit.slots import MISSING, Attribute, Slot, identity, read
from loopwright.numpy._jit.tallies import TALLIES, Tally
from loopwright.numpy._jit.trace import is_supported

_LONGEST = 1000  # items of a list or a dict that is not an argument; past that it is not walked
_DEEPEST = 50
_PLAIN = (type(None), str, bytes, complex, range, type(...))
_BAGS = ("argparse", "collections", "types")  # whose namespaces hold users' settings
_UNUSED = ("__init__", "__repr__", "__eq__")
_REFLECTION = ("getattr", "vars", "__dict__")  # with these, code may reach any attribute
_ARGUMENTS = Attribute("args")
_DEFAULTS = Attribute("__defaults__"), Attribute("__kwdefaults__")


class Habits:
    """What a function has shown of itself, over its calls so far."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # of attributes, in any code that it reaches
        self.varying: set[int] = set()  # the positions, among its numbers, of those that are traced
        self.tallies: set[Tally] = set()  # those that it changes or reads, which it keeps alive
        self.methods: dict[type, list[Any]] = {}

    def learn(self, names: frozenset[str]) -> bool:
        if is_new := not names <= self.names:
            self.names |= names
            self.methods = {}
        return is_new


class Frame:
    """One walk, for one call. Calls with the same `key` differ only in their `leaves`."""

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
            self.obstacle: str | None = None  # why no trace can stand for this call
            self._objects: set[int] = set()  # the identities of the holders of objects' attributes
            self.logs: list[Tally] = []  # they are not walked
            self.counters: dict[int, Tally] = {}  # by slot
            self._key: list[Any] = []
            self._classes: set[type] = set()
            self._seen: dict[int, int] = {}
            self._slot, self._is_argument = 0, True
            self._visit(self.arguments, 0)
            self._is_argument, self._argument_slots = False, len(self.slots)
            self._visit(function, 0)
        self.key = tuple(self._key), tuple(map(repr, self.numbers))

    def has_keys_by_identity(self) -> bool:
        """Whether a dict is keyed by the `id` of a leaf, which its stand-in would not have."""
        ids = set(map(id, self.leaves))
        return any(isinstance(x, dict) and not ids.isdisjoint(x) for x in self.holders)

    def may_count_traces(self, slot: int) -> bool:
        """An integer in an argument or in an attribute is state, such as an optimizer's steps."""
        is_state = slot < self._argument_slots or id(self.slots[slot][0]) in self._objects
        numbers = (self.leaves[n] for n in self.traced_numbers[slot].values())
        return not is_state and all(type(x) is int for x in numbers)

    def _visit_slots(self, holder: Any, keys: Any, depth: int) -> None:
        outer = self._slot
        for key in keys:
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
        varies = len(self.numbers) in self._habits.varying
        if TALLIES and (tally := self._unread(identity(self.slots[self._slot]))):
            self.counters[self._slot], varies = tally, True  # its stand-in shows who reads it
        is_traced = (type(x) is float and self._is_argument) or (
            varies and type(x) is not bool and abs(x) < 2**53
        )
        if is_traced:
            self.traced_numbers.setdefault(self._slot, {})[len(turns)] = len(self.leaves)
            self.leaves.append(x)
        turns.append(len(self.numbers))
        self._key.append(type(x))
        self.numbers.append(None if is_traced else x)

    def _visit_parts(self, x: Any, depth: int) -> bool:
        """Returns whether its parts say all there is to know of `x`."""
        kind = type(x)
        if isinstance(x, list | dict):
            if TALLIES and (tally := self._unread(id(x))):
                self.logs.append(tally)
                return False
            if not self._is_short(x):
                self.holders += [x] * isinstance(x, list)
                return False
            self._key += kind, tuple(x) if isinstance(x, dict) else len(x)
            self.holders.append(x)
            self._visit_slots(x, list(x) if isinstance(x, dict) else range(len(x)), depth)
            if isinstance(x, dict) and not set(map(type, x)) <= {str, int}:
                self._visit_member(tuple(x), depth)
            if kind not in (list, dict) and getattr(x, "__dict__", None) is not x:
                self._visit_attributes(x, depth)
            return True
        if kind is FunctionType:
            return self._visit_function(x, depth)
        if kind is MethodType:
            self._visit(x.__func__, depth + 1)
            self._visit_member(x.__self__, depth)
            return True
        if kind is functools.partial:
            self._visit(x.func, depth + 1)
            self._visit(x.keywords, depth + 1)
            self._visit_slots(x, [_ARGUMENTS], depth)
            return True
        if kind is BuiltinMethodType:
            self._visit_member(x.__self__ if isinstance(x.__self__, dict) else None, depth)
        elif isinstance(x, set | frozenset | deque):
            self._visit_member(tuple(x) if self._is_short(x) else (), depth)
        elif isinstance(x, np.matrix):
            self.obstacle = "it takes or names a numpy.matrix, whose operators differ"
        elif isinstance(x, np.ndarray | BaseArray):  # it cannot be an input, so it is a constant
            mask = getattr(x, "mask", np.False_).tobytes()
            self._key += x.shape, x.dtype, hash(np.asarray(peek(x)).tobytes()), mask
        elif hasattr(kind, "__next__") and is_library(kind.__module__):
            if not isinstance(x, io.IOBase):
                self.obstacle = "it takes or names an iterator"
        else:
            return self._visit_attributes(x, depth)
        return False

    def _visit_attributes(self, x: Any, depth: int) -> bool:
        kind: Any = type(x)
        named = self._habits.names
        if isinstance(x, type):
            self._visit_class(x, depth)
            if not is_library(x.__module__):
                self._visit(getattr(x, "__init__", None), depth + 1)
            return False
        owner = x.__name__ if kind is ModuleType else kind.__module__
        attributes = getattr(x, "__dict__", None)
        if type(attributes) is dict and "__wrapped__" in attributes:
            self._visit(attributes["__wrapped__"], depth + 1)
        if kind is CustomFunction:
            self._visit(x.rules, depth + 1)
        if is_library(owner) and (owner not in _BAGS or kind is ModuleType):
            return False
        is_record = dataclasses.is_dataclass(kind)
        takes_all = is_record or not (kind is ModuleType or named.isdisjoint(_REFLECTION))
        self._key.append(kind)
        self._objects.update(() if kind is ModuleType else (id(x), id(attributes)))
        if type(attributes) is dict:
            takes_all = takes_all or isinstance(x, UserDict | UserList | ChainMap)
            names = [name for name in attributes if takes_all or name in named]
            self._key += names
            self.holders += [attributes] * (kind is not ModuleType)
            self._visit_slots(attributes, names, depth)
        if fields := fields_of(kind):
            self._visit_slots(x, [name for name in fields if takes_all or name in named], depth)
        self._visit_class(kind, depth)
        return is_record

    def _visit_function(self, function: Any, depth: int) -> bool:
        code, variables = function.__code__, function.__globals__
        self._key.append(code)
        if not is_library(variables.get("__name__")):
            self._is_stale |= self._habits.learn((names := names_in(code)).all)
            self._visit_slots(variables, [x for x in names.globals if x in variables], depth)
            if function.__defaults__ or function.__kwdefaults__:
                self._visit_slots(function, _DEFAULTS, depth)
            if attributes := function.__dict__:
                self._visit_slots(attributes, sorted(self._habits.names & attributes.keys()), depth)
            for name in names.imports:
                self._visit(None if is_library(name) else sys.modules.get(name), depth + 1)
        elif not function.__closure__:
            return False
        for cell in function.__closure__ or ():
            self._visit_slots(cell, [None], depth)
        return True

    def _visit_member(self, x: Any, depth: int) -> None:
        """For what has no slot to take a stand-in, such as a key or an item of a set."""
        if isinstance(x, tuple):
            self._key += type(x), len(x)
            for item in x:
                self._visit_member(item, depth)
        elif type(x) in NUMBERS:
            self._key.append(repr(x))
        elif is_array(x):
            self.kept.append(x)
            self._key.append(id(x))
        else:
            self._visit(x, depth + 1)

    def _visit_class(self, kind: type, depth: int) -> None:
        """The methods and other attributes of a class that the code may reach."""
        if kind in self._classes:
            return
        self._classes.add(kind)
        if kind not in self._habits.methods:
            self._habits.methods[kind] = [
                (base, Attribute(name))
                for base in kind.__mro__
                if not is_library(base.__module__)
                for name, member in vars(base).items()
                if name in self._habits.names
                or (name.startswith("__") and type(member) is FunctionType and name not in _UNUSED)
            ]
        for base, name in self._habits.methods[kind]:
            member = vars(base).get(name)
            if type(member) is property:
                self._visit((member.fget, member.fset), depth + 1)
            elif type(member) in (FunctionType, staticmethod, classmethod):
                self._visit(getattr(member, "__func__", member), depth + 1)
            else:
                self._visit_slots(base, [name], depth)

    def _unread(self, key: Hashable) -> Tally | None:
        """A trace that skips a tally is kept under a key that ends once something reads it."""
        if (tally := tallies.find(key)) is None or tally.is_read:
            return None
        self._key.append(tally)
        return tally

    def _is_short(self, x: Any) -> bool:
        return self._is_argument or len(x) <= _LONGEST


def is_array(x: Any) -> bool:
    is_plain = type(x) in (np.ndarray, np.memmap) or isinstance(x, np.generic)
    return (is_plain or issubclass(type(x), BaseArray)) and is_supported(x.dtype)
