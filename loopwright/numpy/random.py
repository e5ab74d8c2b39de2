"""Mirrors `numpy.random`, with the same streams. Some draws are differentiable by parameter."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright.numpy._core.arrays import BaseArray
from loopwright.numpy._core.fallbacks import call_numpy
from loopwright.numpy._core.operands import as_array, static
from loopwright.numpy._core.placement import compute_pending, is_traced

# Reparameterized distributions: name -> (standard draw, parameters with defaults, formula).
_FAMILIES: dict[str, tuple[str, dict[str, float], Callable[..., Any]]] = {
    "normal": ("normal", {"loc": 0.0, "scale": 1.0}, lambda z, loc, scale: loc + scale * z),
    "laplace": ("laplace", {"loc": 0.0, "scale": 1.0}, lambda z, loc, scale: loc + scale * z),
    "logistic": ("logistic", {"loc": 0.0, "scale": 1.0}, lambda z, loc, scale: loc + scale * z),
    "gumbel": ("gumbel", {"loc": 0.0, "scale": 1.0}, lambda z, loc, scale: loc + scale * z),
    "uniform": ("uniform", {"low": 0.0, "high": 1.0}, lambda z, low, high: low + (high - low) * z),
    "exponential": ("exponential", {"scale": 1.0}, lambda z, scale: scale * z),
    "rayleigh": ("rayleigh", {"scale": 1.0}, lambda z, scale: scale * z),
    "lognormal": ("normal", {"mean": 0.0, "sigma": 1.0}, lambda z, m, s: np.exp(m + s * z)),
}


class _Source:
    """Wraps a NumPy generator, so that its methods take and return Loopwright arrays.

    Each subclass derives from NumPy's class too, since other libraries take no other as a seed.
    """

    _plain: Any

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in vars(_Source) or name in vars(type(self)):
            return super().__getattribute__(name)
        found = getattr(self._plain, name)
        if not callable(found):
            return found
        return functools.partial(self._of_family if name in _FAMILIES else self._draw, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return wrapping, (self._plain,)

    def __setstate__(self, state: Any) -> None:
        """Reads a generator from a pickle of the first release."""
        self._share(state["_plain"])

    def _share(self, plain: Any) -> None:
        self._plain = plain
        super().__init__(plain._bit_generator)  # type: ignore[call-arg]

    def __repr__(self) -> str:
        return repr(self._plain)

    def _draw(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if (out := kwargs.pop("out", None)) is not None:
            size = {} if name == "permuted" else {"size": out.shape}
            out[...] = self._draw(name, *args, **{**kwargs, **size})
            return out
        args, kwargs = static((args, kwargs), f"a parameter of random.{name}")
        return call_numpy(getattr(self._plain, name), args, kwargs)

    def _of_family(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Draws as `formula(standard draw, *parameters)`, which is differentiable."""
        if _are_known((args, kwargs)):
            return self._draw(name, *args, **kwargs)
        standard, defaults, formula = _FAMILIES[name]
        names = [*defaults, "size"]
        if len(args) > len(names) or not kwargs.keys() <= set(names[len(args) :]):
            raise TypeError(f"random.{name} takes {', '.join(names)}.")
        given = {**defaults, "size": None, **dict(zip(names, args, strict=False)), **kwargs}
        size = static(given.pop("size"), "a size")
        parameters = [as_array(x).astype(np.float64, casting="same_kind") for x in given.values()]
        shape = np.broadcast_shapes(*(x.shape for x in parameters))
        if size is not None and np.broadcast_shapes(shape, size) != np.broadcast_shapes(size):
            raise ValueError(f"parameters of shape {shape} do not broadcast to the size {size}.")
        z = self._draw(standard, size=shape or None if size is None else size)
        return formula(z, *parameters)

    def permutation(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not (is_traced(x) and as_array(x).ndim):
            return self._draw("permutation", x, *args, **kwargs)
        array, axis = as_array(x), kwargs.get("axis", args[0] if args else 0)
        return np.take(array, self._draw("permutation", array.shape[axis]), axis)

    def shuffle(self, x: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(x, BaseArray):
            array: Any = x
            axis = kwargs.get("axis", args[0] if args else 0)
            array[...] = np.take(array, self._draw("permutation", x.shape[axis]), axis)
            return
        self._plain.shuffle(x, *args, **kwargs)

    def choice(self, a: Any, *args: Any, **kwargs: Any) -> Any:
        if not (is_traced(a) and as_array(a).ndim):
            return self._draw("choice", a, *args, **kwargs)
        array, axis = as_array(a), kwargs.pop("axis", 0)
        return np.take(array, self._draw("choice", array.shape[axis], *args, **kwargs), axis)

    def multivariate_normal(self, mean: Any, cov: Any, size: Any = None, **options: Any) -> Any:
        if _are_known((mean, cov)):
            return self._draw("multivariate_normal", mean, cov, size, **options)
        center, matrix = as_array(mean), as_array(cov).astype(np.float64)
        shape = () if size is None else np.broadcast_shapes(static(size, "a size"))
        if options.get("method") == "cholesky":
            factor = np.linalg.cholesky(matrix).T
        elif options.get("method") == "eigh":
            variances, directions = np.linalg.eigh(matrix)
            factor = (directions * np.sqrt(abs(variances))).T
        else:
            left, variances, right = np.linalg.svd(matrix)
            directions = left.T if isinstance(self, Generator) else right
            factor = np.sqrt(variances)[:, None] * directions
        return self._draw("standard_normal", (*shape, len(center))) @ factor + center


def _are_known(parameters: Any) -> bool:
    """Whether no parameter is traced. Pending ones are computed, so that NumPy checks them."""
    compute_pending(parameters)
    return not is_traced(parameters)


class Generator(_Source, np.random.Generator):  # type: ignore[misc]
    """Works like `numpy.random.Generator`, with the same stream. `default_rng` makes one."""

    def __init__(self, bit_generator: Any) -> None:
        self._share(np.random.Generator(bit_generator))

    def spawn(self, n_children: int) -> list[Generator]:  # type: ignore[override]
        """Returns new generators, independent of this one and of each other."""
        return list(map(wrapping, self._draw("spawn", n_children)))


class RandomState(_Source, np.random.RandomState):  # type: ignore[misc]
    """Works like `numpy.random.RandomState`, with the same stream."""

    def __init__(self, seed: Any = None) -> None:
        self._share(np.random.RandomState(static(seed, "a seed")))


def default_rng(seed: Any = None) -> Generator:
    """Returns a `Generator` with the same stream as `numpy.random.default_rng(seed)`."""
    if isinstance(seed, Generator):
        return seed
    plain = np.random.default_rng(static(getattr(seed, "_plain", seed), "a seed"))
    made: Generator = wrapping(plain)
    return made


def wrapping(generator: Any) -> Any:
    """Wraps a NumPy `Generator` or `RandomState`. The two share their state."""
    kind = RandomState if isinstance(generator, np.random.RandomState) else Generator
    made = kind.__new__(kind)
    made._share(generator)
    return made


_global = wrapping(np.random.mtrand._rand)
_ALIASES = {"ranf": "random_sample", "sample": "random_sample"}

__all__ = list(np.random.__all__)


def __getattr__(name: str) -> Any:
    if name in __all__ and hasattr(np.random.RandomState, own := _ALIASES.get(name, name)):
        return getattr(_global, own)
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(np.random, name)
