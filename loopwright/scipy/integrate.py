"""Mirrors `scipy.integrate`. The derivatives of an ODE's solution solve further ODEs."""

from __future__ import annotations

import functools
from typing import Any

import numpy
import scipy.integrate as _original

from loopwright import numpy as np
from loopwright.errors import LoopwrightError
from loopwright.numpy._core.fallbacks import fall_back
from loopwright.numpy._core.placement import is_traced
from loopwright.numpy._core.pytrees import Function, flatten
from loopwright.scipy._mirrors import mirroring
from loopwright.transforms.custom import custom_derivative
from loopwright.transforms.grad import jvp, vjp

__all__ = ["odeint"]
__getattr__ = mirroring(_original)

_OPTIONS = {"rtol", "atol", "h0", "hmax", "hmin", "mxstep"}


def odeint(func: Function, y0: Any, t: Any, args: Any = (), **options: Any) -> Any:
    """Solves `dy/dt = func(y, t, *args)` from `y0`, and returns y at each of the times `t`.

    It is differentiable by `y0`, `t` and the arrays in `args`. The solver calls `func` in Python.
    """
    leaves, build = flatten(tuple(args))
    if not is_traced((y0, t, leaves)) or options.keys() - _OPTIONS - {"tfirst"}:
        return fall_back(_original.odeint, (func, y0, t, tuple(args)), options)
    is_time_first = options.pop("tfirst", False)
    moving = {n: x.shape for n, x in enumerate(leaves) if is_traced(x) and x.dtype.kind == "f"}

    def slope(y: Any, time: Any, parameters: Any) -> Any:
        own, start = list(leaves), 0
        for n, shape in moving.items():
            own[n] = parameters[start : (start := start + leaves[n].size)].reshape(shape)
        point = (time, y) if is_time_first else (y, time)
        return np.asarray(func(*point, *build(iter(own))), float).reshape(y.shape)

    parameters = np.concatenate([np.zeros(0), *(np.ravel(leaves[n]) for n in moving)])
    given = np.atleast_1d(np.asarray(y0, float)), np.asarray(t, float), parameters
    return _solved(*given, slope=slope, options=options)


@custom_derivative
def _solved(y0: Any, t: Any, parameters: Any, *, slope: Function, options: Any) -> Any:
    def plain(y: Any, time: float) -> Any:
        return numpy.asarray(slope(np.array(y), time, parameters))

    ys, report = fall_back(_original.odeint, (plain, y0, t), {**options, "full_output": True})
    if "successful" not in report["message"] and t[0] != t[-1]:
        raise LoopwrightError(f"odeint failed: {report['message']}")
    return ys


@_solved.defjvp
def _forward(
    tangents: Any, ys: Any, y0: Any, t: Any, p: Any, *, slope: Function, options: Any
) -> Any:
    (dy, dt, dp), n, m = tangents, len(y0), len(p)

    def both(z: Any, time: Any, q: Any) -> Any:
        return np.concatenate(jvp(lambda y, p: slope(y, time, p), (z[:n], q[:m]), (z[n:], q[m:])))

    slopes = _slopes(slope, ys, t, p)
    start = np.concatenate([y0, dy - slopes[0] * dt[0]])
    found = _solved(start, t, np.concatenate([p, dp]), slope=both, options=options)
    return found[:, n:] + slopes * dt[:, None]


@_solved.defvjp
def _backward(g: Any, ys: Any, y0: Any, t: Any, p: Any, *, slope: Function, options: Any) -> Any:
    """Solves for y and the cotangents of y and `p` together, back over each interval."""
    n = len(y0)

    def adjoint(z: Any, time: Any, q: Any) -> Any:
        value, pullback = vjp(lambda y, p: slope(y, time, p), z[:n], q)
        return np.concatenate([value, *pullback(-z[n : 2 * n])])

    solve = functools.partial(_solved, slope=adjoint, options=options)
    of_y, of_p, slopes = np.zeros(n), np.zeros(len(p)), _slopes(slope, ys, t, p)
    for i in range(len(t) - 1, 0, -1):
        z = solve(np.concatenate([ys[i], of_y + g[i], of_p]), t[[i, i - 1]], p)[1]
        of_y, of_p = z[n : 2 * n], z[2 * n :]
    of_t = np.concatenate([[-of_y @ slopes[0]], np.sum(g[1:] * slopes[1:], 1)])
    return of_y + g[0], of_t, of_p


def _slopes(slope: Function, ys: Any, t: Any, p: Any) -> Any:
    return np.stack([slope(y, time, p) for y, time in zip(ys, t, strict=True)])
