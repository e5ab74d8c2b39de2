"""Supports inputs that have a default: the initializers that a model also lists as inputs.

They are imported as constants, so that they can be folded and packed. A run that passes some of
them by name uses a *variant* of the model, with those as inputs. It is compiled on first use.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar, cast

from loopwright.bridges.onnx.program import ValueInfo
from loopwright.graph.graph import Graph
from loopwright.graph.ir.inputs import Inputs
from loopwright.graph.runtime.executable import Executable

Declarations = Mapping[str, ValueInfo]
Model = TypeVar("Model")


def with_defaults(
    usual: Model, optional: Declarations, variant: Callable[[Declarations], Model]
) -> Model:
    """Returns a copy of the graph or executable `usual` that also accepts the `optional` inputs.

    For a run that passes some of them, `variant(passed)` must return a model that takes those.
    """
    mixin = _Graph if isinstance(usual, Graph) else _Executable
    subclass = type(type(usual).__name__, (mixin, type(usual)), {})  # `usual` may be dynamic
    return cast(Model, subclass(usual, optional, variant))


class _WithDefaults:
    """A mixin that copies the state of `usual`, and picks the variant for each run's inputs."""

    def __init__(
        self, usual: Any, optional: Declarations, variant: Callable[[Declarations], Any]
    ) -> None:
        vars(self).update(vars(usual))
        self._usual, self._optional, self._variant = usual, optional, variant
        self._variants: dict[tuple[str, ...], Any] = {(): usual}

    def _variant_for(self, inputs: Inputs) -> Any:
        fed = tuple(x for x in self._optional if x in inputs) if isinstance(inputs, Mapping) else ()
        if fed not in self._variants:
            self._variants.setdefault(fed, self._variant({x: self._optional[x] for x in fed}))
        return self._variants[fed]

    def __reduce__(self) -> Any:
        return with_defaults, (self._usual, self._optional, self._variant)


class _Graph(_WithDefaults, Graph):
    def evaluate(self, inputs: Inputs) -> Any:
        return self._variant_for(inputs).evaluate(inputs)

    def compile(self, *args: Any, **options: Any) -> Any:
        variant = partial(_compiled, self._variant, args, options)
        return with_defaults(self._usual.compile(*args, **options), self._optional, variant)


class _Executable(_WithDefaults, Executable):
    def run(self, inputs: Inputs) -> Any:
        return self._variant_for(inputs).run(inputs)

    def profile(self, inputs: Inputs | None = None, runs: int = 10) -> Any:
        return self._variant_for(inputs or ()).profile(inputs, runs)


def _compiled(
    variant: Callable[[Declarations], Graph], args: Any, options: Any, fed: Declarations
) -> Any:
    return variant(fed).compile(*args, **options)
