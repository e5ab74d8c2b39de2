"""Turns a dry run's result and assignments into templates, from which each replay builds its own.

A template is a function from a `ReplayState` to an object, such as a tuple of the graph's outputs.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from loopwright.graph.ir.tracers import Tracer, primal, unwrap_closed
from loopwright.numpy._core import arrays
from loopwright.numpy._core.access import viewed
from loopwright.numpy._core.arrays import BaseArray, Role, Storage
from loopwright.numpy._core.devices import is_supported, on_host
from loopwright.numpy._core.views import Strides, Taken, View, apply_views, strided_copy
from loopwright.transforms.jit.replayed import fingerprints
from loopwright.transforms.jit.replayed.proxies import Namespace
from loopwright.transforms.jit.replayed.sandbox import Sandbox


class ReplayState(NamedTuple):
    """What the templates build from, during one replay."""

    found: Sequence[Any]  # the objects that the guards found
    outputs: Sequence[Any]  # the graph's outputs
    made: dict[Any, Any]  # what each template has built so far
    converted: frozenset[Any]  # templates whose arrays switch between NumPy and Loopwright


Template = Callable[[ReplayState], Any]


class Assignment(NamedTuple):
    """An assignment to a variable, an attribute or an item that is outside the function."""

    put: Callable[[Any, Any, Any], None]
    holder: int
    key: Any
    value: Template


class TemplateBuilder:
    """Makes the templates of a dry run. `values` collects what the graph must output for them."""

    def __init__(self, sandbox: Sandbox, inputs: Mapping[Storage, int]) -> None:
        self.values: list[Any] = []
        self._sandbox, self._inputs = sandbox, inputs
        self._templates: dict[int, tuple[Any, Template]] = {}

    def output(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def assignments(self) -> list[Assignment]:
        """Returns the assignments that the function made to copies of outside objects."""
        found = []
        for position, items, before, put in self._sandbox.mutable_copies:
            now, original = items(), self._sandbox.found[position]
            is_ordered = type(now) is Namespace or list(now)[: len(before)] == list(before)
            if not is_ordered or (type(original) is list and len(now) != len(before)):
                origin = self._sandbox.guards.origin_at(position)
                self._sandbox.refuse(f"adds to {origin.name}, or takes from it", origin)
            for key, x in now.items():
                if before.get(key, self) is not x and key not in ("__builtins__", "__slotnames__"):
                    found.append(Assignment(put, position, self._key(key), self.template(x)))
        return found

    def template(self, x: Any) -> Template:
        if (position := self._sandbox.positions.get(id(x))) is not None:
            return lambda call: call.found[position]
        if fingerprints.is_value(x) or fingerprints.is_scalar(x):
            return lambda call: x
        if id(x) not in self._templates:
            self._templates[id(x)] = x, _once(self._new(x), type(x) is not Storage)
        return self._templates[id(x)][1]

    def _new(self, x: Any) -> Template:
        kind = type(x)
        if kind is Storage:
            return self._whole(x)
        if issubclass(kind, BaseArray):
            return self._array(x)
        if kind in (list, tuple):
            items = list(map(self.template, x))
            return lambda call: kind([item(call) for item in items])
        if kind in (dict, OrderedDict):
            entries = [(self._key(key), self.template(item)) for key, item in x.items()]
            return lambda call: kind({key: item(call) for key, item in entries})
        if kind is SimpleNamespace:
            names = self._new(vars(x))
            return lambda call: kind(**names(call))
        if self._sandbox.is_copied_class(kind):
            original = self.template(kind)
        elif issubclass(kind, tuple) and hasattr(kind, "_fields"):  # as `svd` gives
            original = lambda call: kind  # noqa: E731
        else:
            self._sandbox.refuse(f"gives back or stores a {kind.__name__} that it has made")
        if issubclass(kind, tuple):
            fields = self._new(tuple(tuple.__iter__(x)))
            return lambda call: tuple.__new__(original(call), fields(call))
        attributes = self._new(dict(vars(x)))
        return lambda call: _instance(original(call), attributes(call))

    def _key(self, key: Any) -> Any:
        if not fingerprints.is_key(key):
            self._sandbox.refuse(f"uses a {type(key).__name__} as the key of a dict that it leaves")
        return key

    def _array(self, x: BaseArray) -> Template:
        if type(unwrap_closed(x._storage.value)) is Tracer or Taken in map(type, x._views):
            self._sandbox.refuse("gives back or stores a view at an index that depends on data")
        if x._role is not Role.ARRAY:
            n, role = self.output(primal(x._storage.value)), x._role
            return lambda call: arrays.as_scalar(on_host(call.outputs[n]), role)
        if (position := self._inputs.get(x._storage)) is None:
            whole = self.template(x._storage)
        else:
            whole = lambda call: call.found[position]  # noqa: E731
        views = x._views
        return (lambda call: view_of(whole(call), views)) if views else whole

    def _whole(self, storage: Storage) -> Template:
        if storage.is_shared or not is_supported(storage.value.dtype):
            self._sandbox.refuse("gives back or stores an array that no graph could")
        n = self.output(primal(storage.value))
        strides = arrays.strides_of(arrays.base_array(storage))
        return lambda call: _array(call.outputs[n], strides)


def view_of(x: Any, views: tuple[View, ...]) -> Any:
    return functools.reduce(viewed, views, x) if isinstance(x, BaseArray) else apply_views(views, x)


def _once(template: Template, is_visible: bool) -> Template:
    """Makes a template build its object once per replay, so that shared references stay shared."""

    def shared(call: ReplayState) -> Any:
        if template not in call.made:
            made = template(call)
            is_other = is_visible and template in call.converted
            call.made[template] = _converted(made) if is_other else made
        return call.made[template]

    return shared


def _converted(array: Any) -> Any:
    return arrays.shared_array(array) if type(array) is np.ndarray else array.__array__()


def _array(value: Any, strides: Strides) -> Any:
    return arrays.new_array(value if strides is None else strided_copy(on_host(value), strides))


def _instance(kind: type, attributes: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    vars(made).update(attributes)
    return made
