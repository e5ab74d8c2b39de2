"""Gives a dry run copies of what its function can reach, so that the program is left untouched.

Only three kinds of object get in: immutable values, entries of the allow list, and copies that hold
only such objects. Anything else becomes an `Opaque`, which ends the dry run when it is used. So the
function's behaviour here depends only on the reads that made the copies, and each read leaves a
guard. Globals and attributes are copied lazily, when they are first read.
"""

from __future__ import annotations

import dataclasses
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from inspect import ismethod, unwrap
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from loopwright.numpy._core import wrapping as _wrapping
from loopwright.numpy._core.arrays import BaseArray, Role
from loopwright.numpy._core.pytrees import Function
from loopwright.transforms.custom import CustomFunction
from loopwright.transforms.jit.replayed import allow_list, fingerprints, guards, proxies
from loopwright.transforms.jit.replayed.fingerprints import Fingerprint
from loopwright.transforms.jit.replayed.guards import ARGUMENTS, KEYWORDS, MISSING, Getter, Origin
from loopwright.transforms.jit.replayed.proxies import ModuleProxy, Namespace, Opaque

MAX_ITEMS = 1000  # in a list or a dict, since each item adds a guard to every call

# Class metadata of Python and `dataclasses`. Allowed code cannot read it, so it needs no guard.
_METADATA = ("__dataclass_", "__annotat", "__orig_", "__parameters__", "__match_args__", "_field_")
_NOT_COPIED = {"__dict__", "__weakref__", "__slots__", "__slotnames__", "__init_subclass__"}
_HOOKS = ("__getattr__", "__getattribute__", "__del__")
_FIELD = type(Origin.name)  # the descriptor class of a named tuple's fields


class Refused(BaseException):
    """Ends a dry run. It is not an `Exception`, so that `except Exception` does not catch it."""


class MutableCopy(NamedTuple):
    """A copy that the function may write to. Comparing `items()` with `before` finds the writes."""

    position: int  # of the original
    items: Callable[[], Mapping[Any, Any]]
    before: dict[Any, Any]
    put: Callable[[Any, Any, Any], None]  # writes one item into the original


class Sandbox:
    """Copies each object that a dry run reads, and guards the read, so no original is changed.

    `tracer_for(array, position)` gives the traced array that stands in for an array.
    """

    def __init__(self, function: Any, args: Any, kwargs: Any, tracer_for: Function) -> None:
        self.guards, self.mutable_copies = guards.Guards(), list[MutableCopy]()
        self.found: list[Any] = [args, kwargs, function]  # the originals, by position
        self.positions: dict[int, int] = {}  # id of a copy -> position of its original
        self.pure: list[Any] = []  # the originals that are on the allow list
        self.has_our_arrays = self.asks_for_plain_arrays = False
        self.refusal: str | None = None  # why the dry run cannot become a replay
        self._tracer_for, self._copies = tracer_for, dict[int, tuple[int, Any]]()
        self._origin, self._parameters = _origins(function, args, kwargs)
        self._rebuilt: set[int] = set()  # the copies that lack the attributes of their originals
        self._kept: list[Any] = []  # keeps the copies alive, so that no id is reused

    def note_refusal(self, reason: str, origin: Origin | None) -> None:
        """Records why the dry run fails, in case `Refused` is caught. The first reason is kept."""
        self.refusal = self.refusal or (origin or self._here() or self._origin).explained(reason)

    def refuse(self, reason: str, origin: Origin | None = None) -> NoReturn:
        self.note_refusal(reason, origin)
        raise Refused

    def call(self) -> Any:
        """Calls a copy of the function on copies of its arguments."""
        origin, parameters = self._origin, self._parameters
        args, kwargs = self.found[ARGUMENTS], self.found[KEYWORDS]
        self._add_guard(_itself, ARGUMENTS, None, origin.child("'s arguments"), len)
        self._add_guard(_itself, KEYWORDS, None, origin.child("'s keywords"), tuple)
        function = self.read(_itself, guards.FUNCTION, None, origin)
        own = [self.read(operator.getitem, ARGUMENTS, n, parameters[n]) for n in range(len(args))]
        named = {x: self.read(operator.getitem, KEYWORDS, x, parameters[x]) for x in kwargs}
        return function(*own, **named)

    def read(self, get: Getter, holder: int, key: Any, origin: Origin) -> Any:
        """Guards `get(found[holder], key)`, and returns the sandbox's copy of that object."""
        x, position = get(self.found[holder], key), len(self.found)
        if x is MISSING or fingerprints.is_value(x):
            self._add_guard(get, holder, key, origin, fingerprints.of_value(x), x)
            return x
        if (pure := self._pure_version(x)) is not None:
            self._add_guard(get, holder, key, origin, id, x)
            self.pure.append(x)
            self.positions.setdefault(id(pure), position)
            return pure
        if id(x) in self._copies:
            first, copy = self._copies[id(x)]
            self._add_guard(get, holder, key, origin, fingerprints.nothing, x)
            self.guards.same.append((position, first))
            if type(copy) is Namespace:
                self.refuse(f"uses {origin.name}, which holds attributes", origin)
            return copy
        fingerprint, make = self._copier_for(x)
        self._add_guard(get, holder, key, origin, fingerprint, x)
        if _has_identity(x):
            self.guards.distinct.append(position)
        return self._remembered(position, make(x, position, origin))

    def is_copied_class(self, kind: type) -> bool:
        return id(kind) in self.positions and self.found[self.positions[id(kind)]] is not kind

    def _add_guard(
        self,
        get: Getter,
        holder: int,
        key: Any,
        origin: Origin,
        fingerprint: Fingerprint,
        x: Any = None,
    ) -> None:
        x = get(self.found[holder], key) if x is None else x
        self.found.append(x)
        guard = guards.Guard(get, holder, key, type(x), fingerprint, fingerprint(x), origin)
        self.guards.reads.append(guard)

    def _remembered(self, position: int, copy: Any) -> Any:
        """Registers a copy. Call it before copying an object's parts, which may refer to it."""
        original = self.found[position]
        if _has_identity(original):
            self._copies[id(original)] = position, copy
        self.positions[id(copy)] = position
        self._kept.append(copy)
        return copy

    def _pure_version(self, x: Any) -> Any:
        if x is type or x is callable or x is getattr or x is hasattr or x is isinstance:
            return self._inspecting(x)
        is_wrapped = type(x) is FunctionType and x.__globals__ is vars(_wrapping)
        if (is_wrapped and vars(x).get("has_effects") is False) or type(x) is _FIELD:
            return x
        if allow_list.is_from_scipy(x):
            self.has_our_arrays = True
            return x
        if (pure := allow_list.pure_version(x)) is not None:
            self.asks_for_plain_arrays |= x is np.ndarray
            self.has_our_arrays |= pure is x and allow_list.is_from_loopwright(x)
        return pure

    def _inspecting(self, builtin: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a builtin such as `type` or `getattr`, to refuse what would expose the sandbox."""

        def inspect(x: Any, *rest: Any) -> Any:
            is_array, is_by_name = issubclass(type(x), BaseArray), builtin in (getattr, hasattr)
            if is_by_name and not allow_list.is_safe_name(rest[0]):
                self.refuse(f"uses {rest[0]}")
            if is_array and x._role is not Role.ARRAY:
                scalar = x.dtype.type().item() if x._role is Role.NUMBER else x.dtype.type()
                if builtin is not getattr or not hasattr(scalar, rest[0]):
                    return builtin(scalar, *rest) if builtin is not type else refuse()
            is_disguised = type(x) in (Opaque, ModuleProxy) and not is_by_name
            is_partial = id(x) in self._rebuilt and builtin is not callable
            is_typed = builtin is type and (rest or is_array)
            return refuse() if is_disguised or is_partial or is_typed else builtin(x, *rest)

        def refuse() -> NoReturn:
            self.refuse(f"asks for {builtin.__name__}() of an array or an outside object")

        self._kept.append(inspect)
        return inspect

    def _copier_for(self, x: Any) -> tuple[Fingerprint, Callable[[Any, int, Origin], Any]]:
        """Returns the fingerprint function for `x`, and the method that copies it."""
        kind = type(x)
        if fingerprints.is_input(x):
            return fingerprints.of_array, self._array
        if kind in (list, tuple) and len(x) <= MAX_ITEMS:
            return len, self._sequence
        if kind in (dict, OrderedDict) and len(x) <= MAX_ITEMS and all(map(fingerprints.is_key, x)):
            return fingerprints.of_keys, self._dict
        if kind is FunctionType and (not _is_ours(x) or _is_from_a_transform(x)):
            return fingerprints.of_function, self._function
        if kind is ModuleType:
            return fingerprints.nothing, self._module
        if kind is type and _can_copy(x):
            return fingerprints.of_class, self._class
        if kind is SimpleNamespace or (type(kind) is type and _can_copy(kind)):
            if isinstance(x, tuple):
                return len, self._named_tuple
            return fingerprints.nothing, self._instance
        if kind in _PARTS or hasattr(kind, "_jitted"):
            return fingerprints.nothing, self._from_parts
        return fingerprints.of_unknown, self._unknown

    def _unknown(self, x: Any, position: int, origin: Origin) -> Opaque:
        is_long = type(x) in (list, tuple, dict) and len(x) > MAX_ITEMS
        what = f"has over {MAX_ITEMS:,} items" if is_long else "is not known to be pure"
        return self._opaque(f"uses {origin.name}, which {what}")

    def _opaque(self, reason: str, origin: Origin | None = None) -> Opaque:
        opaque = Opaque()
        object.__setattr__(opaque, "touch", lambda: self.refuse(reason, origin))
        return opaque

    def _array(self, x: Any, position: int, origin: Origin) -> Any:
        self.has_our_arrays |= isinstance(x, BaseArray)
        return self._tracer_for(x, position)

    def _items(self, position: int, keys: Any, origin: Origin) -> Iterator[Any]:
        return (self.read(operator.getitem, position, x, origin.child(f"[{x!r}]")) for x in keys)

    def _sequence(self, x: Any, position: int, origin: Origin) -> Any:
        if type(x) is tuple:
            return tuple(self._items(position, range(len(x)), origin))
        copy: list[Any] = self._remembered(position, [])
        copy += list(self._items(position, range(len(x)), origin))
        self._track_writes(position, lambda: dict(enumerate(copy)), operator.setitem)
        return copy

    def _dict(self, x: Any, position: int, origin: Origin) -> Any:
        copy = self._remembered(position, type(x)())
        copy.update(zip(keys := list(x), self._items(position, keys, origin), strict=True))
        self._track_writes(position, lambda: copy, operator.setitem)
        return copy

    def _track_writes(
        self, position: int, items: Callable[[], Mapping[Any, Any]], put: Any
    ) -> None:
        self.mutable_copies.append(MutableCopy(position, items, dict(items()), put))

    def _namespace(
        self, holder: int, key: str, origin: Origin, fingerprint: Fingerprint = fingerprints.nothing
    ) -> Namespace:
        """Returns a lazy copy of the dict that is the attribute `key` of `found[holder]`."""
        real, position = getattr(self.found[holder], key), len(self.found)
        self._add_guard(getattr, holder, key, origin, fingerprint, real)
        if id(real) in self._copies:
            first, namespace = self._copies[id(real)]
            self.guards.same.append((position, first))
            if type(namespace) is not Namespace:
                self.refuse(f"uses the attributes of {origin.name} as a dict", origin)
            return namespace
        self.guards.distinct.append(position)
        namespace, before = self._remembered(position, Namespace()), dict[str, Any]()
        self.mutable_copies.append(
            MutableCopy(position, lambda: namespace, before, operator.setitem)
        )
        prefix = f"{origin.name}." * (key == "__dict__")

        def load(name: str) -> Any:
            if not allow_list.is_safe_name(name):  # only Python or NumPy can be asking
                return MISSING
            place = (self._here() or origin)._replace(name=prefix + name)
            if (copy := self.read(_entry, position, name, place)) is not MISSING:
                namespace[name] = before[name] = copy
            return copy

        namespace.load = load
        return namespace  # type: ignore[no-any-return]

    def _here(self) -> Origin | None:
        """Returns the line of sandboxed code that is running, if any."""
        frame: Any = sys._getframe(1)
        while frame is not None and type(frame.f_globals) is not Namespace:
            frame = frame.f_back
        return frame and Origin("", frame.f_code.co_filename, frame.f_lineno)

    def _module(self, x: Any, position: int, origin: Origin) -> Any:
        copy = self._remembered(position, ModuleProxy())
        copy.__dict__ = self._namespace(position, "__dict__", origin)
        return copy

    def _function(self, x: Any, position: int, origin: Origin) -> Any:
        code, is_ours = x.__code__, _is_ours(x)
        if not is_ours and (blocker := allow_list.find_blocker(code)):
            return self._opaque(blocker[0], Origin("", code.co_filename, blocker[1]))
        self.has_our_arrays |= is_ours
        names = x.__globals__ if is_ours else self._globals(position, origin)
        self._add_guard(getattr, position, "__closure__", origin, fingerprints.nothing)
        closure, fresh, cells = len(self.found) - 1, [], []
        for n, name in enumerate(code.co_freevars):
            line = allow_list.first_use(code, name)
            place = origin if is_ours else Origin(name, code.co_filename, line)
            is_new = id(x.__closure__[n]) not in self._copies
            fresh += [(len(self.found), place)] * is_new
            cells.append(self.read(operator.getitem, closure, n, place))
        copy = self._remembered(position, FunctionType(code, names, x.__name__, None, tuple(cells)))
        for cell, place in fresh:  # only now, since a function may find itself in its closure
            self._fill(self._copies[id(self.found[cell])][1], cell, place)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(x, name) is not None:
                setattr(copy, name, self.read(getattr, position, name, origin.child(f".{name}")))
        self._add_guard(getattr, position, "__dict__", origin, fingerprints.of_keys)
        attributes = len(self.found) - 1
        for name in filter(allow_list.is_safe_name, list(vars(x))):
            place = origin.child(f".{name}")
            vars(copy)[name] = self.read(operator.getitem, attributes, name, place)
        self._track_writes(attributes, lambda: vars(copy), operator.setitem)
        return copy

    def _globals(self, function: int, origin: Origin) -> Namespace:
        names = self._namespace(function, "__globals__", origin)
        if "__builtins__" not in names:
            names["__builtins__"] = self._namespace(function, "__builtins__", origin)
        return names

    def _fill(self, cell: CellType, position: int, origin: Origin) -> None:
        if (content := self.read(_content, position, None, origin)) is not MISSING:
            cell.cell_contents = content
        self._track_writes(position, lambda: {"cell_contents": _content(cell, None)}, setattr)

    def _class(self, x: Any, position: int, origin: Origin) -> Any:
        bases = self.read(getattr, position, "__bases__", origin)
        if id(x) in self._copies:  # copying a base class has copied it already
            return self._copies[id(x)][1]
        hooks: dict[str, Any] = {"__getattr__": ModuleProxy.__getattr__}
        hooks |= {"__repr__": proxies.not_comparable} if x.__repr__ is object.__repr__ else {}
        copy = self._remembered(position, type(x.__name__, bases, hooks))
        for name, member in list(vars(x).items()):
            if name.startswith(_METADATA):
                setattr(copy, name, member)
            elif name not in _NOT_COPIED:
                own = self.read(_member, position, name, origin.child(f".{name}"))
                setattr(copy, name, proxies.OpaqueMember(own) if type(own) is Opaque else own)
        self._track_writes(position, lambda: vars(copy), setattr)
        return copy

    def _instance(self, x: Any, position: int, origin: Origin) -> Any:
        kind = self.read(_type, position, None, origin)
        if id(x) in self._copies:
            return self._copies[id(x)][1]
        is_bag = kind is SimpleNamespace
        copy = self._remembered(position, ModuleProxy() if is_bag else object.__new__(kind))
        if not hasattr(x, "__dict__"):
            return copy
        attributes = self._namespace(position, "__dict__", origin, fingerprints.of_keys)
        object.__setattr__(copy, "__dict__", attributes)
        for name in list(vars(x)):  # load now what Python would find without `__getattr__`
            if dataclasses.is_dataclass(x) or any(name in vars(base) for base in type(x).__mro__):
                attributes.load(name)
        return copy

    def _named_tuple(self, x: Any, position: int, origin: Origin) -> Any:
        kind = self.read(_type, position, None, origin)
        if getattr(x, "__dict__", None) is not None:
            return self._unknown(x, position, origin)
        return tuple.__new__(kind, self._items(position, range(len(x)), origin))

    def _from_parts(self, x: Any, position: int, origin: Origin) -> Any:
        names, make = _PARTS.get(type(x), (("_jitted",), _calling))
        copy = make(*(self.read(getattr, position, name, origin) for name in names))
        if hasattr(copy, "__dict__") and type(x) is not MethodType:
            self._rebuilt.add(id(copy))
            self._track_writes(position, lambda: vars(copy), setattr)
        return copy


def _origins(
    function: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Origin, dict[Any, Origin]]:
    """Returns the `Origin` of a function, and that of each argument by position or keyword."""
    inner = unwrap(function)
    name, code = getattr(inner, "__name__", "the function"), getattr(inner, "__code__", None)
    keys = {n: f"argument {n}" for n in range(len(args))} | {x: x for x in kwargs}
    if code is None:
        origin = Origin(name, repr(inner), 0)
        return origin, {key: origin._replace(name=x) for key, x in keys.items()}
    keys |= dict(enumerate(code.co_varnames[ismethod(inner) : code.co_argcount]))
    own = {
        key: Origin(x, code.co_filename, allow_list.first_use(code, x)) for key, x in keys.items()
    }
    return Origin(name, code.co_filename, code.co_firstlineno), own


def _calling(function: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__name__ = function.__name__ if type(function) is FunctionType else "function"
    return call


def _custom(function: Any, rules: Any) -> Any:
    made = CustomFunction(function)
    made.rules = rules
    return made


_PARTS: dict[type, tuple[tuple[str, ...], Callable[..., Any]]] = {
    CellType: ((), CellType),
    MethodType: (("__func__", "__self__"), MethodType),
    partial: (("func", "args", "keywords"), lambda f, args, named: partial(f, *args, **named)),
    staticmethod: (("__func__",), staticmethod),
    classmethod: (("__func__",), classmethod),
    property: (("fget", "fset"), property),
    slice: (("start", "stop", "step"), slice),
    CustomFunction: (("function", "rules"), _custom),
}


def _has_identity(x: Any) -> bool:
    """Whether the program could notice that two reads give the very same object."""
    return type(x) not in (tuple, MethodType) and not issubclass(type(x), np.generic)


def _is_ours(x: Any) -> bool:
    module = x.__globals__.get("__name__") if type(x) is FunctionType else x.__module__
    return str(module).partition(".")[0] == "loopwright"


def _is_from_a_transform(function: Any) -> bool:
    return any(function.__globals__ is vars(module) for module in allow_list.TRANSFORMS)


def _can_copy(kind: type) -> bool:
    """Whether a class is pure Python, keeps its attributes in a dict, and has no `_HOOKS`."""
    return kind not in (object, tuple) and all(
        base in (object, tuple)
        or (
            base.__flags__ & _IS_MUTABLE == _HEAP_TYPE
            and "__module__" in vars(base)
            and base.__basicsize__ <= _PLAIN_SIZE + tuple.__basicsize__ * issubclass(base, tuple)
            and not (
                _is_ours(base)
                or vars(base).get("__slots__")
                or any(x in vars(base) for x in _HOOKS)
            )
        )
        for base in kind.__mro__
    )


_HEAP_TYPE, _IS_MUTABLE = 1 << 9, 1 << 9 | 1 << 8  # the second bit marks a type as immutable
_PLAIN_SIZE = type("Plain", (), {}).__basicsize__


def _itself(x: Any, _: None) -> Any:
    return x


def _type(x: Any, _: None) -> type:
    return type(x)


def _member(kind: type, name: str) -> Any:
    return vars(kind)[name]


def _entry(names: dict[str, Any], name: str) -> Any:
    """Looks up a name, including those that NumPy's and Loopwright's modules create lazily."""
    if (found := names.get(name, MISSING)) is MISSING and "__getattr__" in names:
        if str(names.get("__name__")).partition(".")[0] not in ("numpy", "loopwright"):
            return names["__getattr__"]  # a hook that could return anything, so it is not called
        return getattr(sys.modules[names["__name__"]], name, MISSING)
    return found


def _content(cell: CellType, _: None) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
