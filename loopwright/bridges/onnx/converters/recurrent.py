"""RNN, GRU and LSTM, unrolled over time. The inputs of all the steps go through one product."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from loopwright import graph as G
from loopwright.bridges.onnx.converters import elementwise
from loopwright.bridges.onnx.converters.registry import Tensor, converts, require, select, wide
from loopwright.bridges.onnx.files import read_only

Direction = Literal["forward", "reverse", "bidirectional"]
Floats = list[float] | None
Activation = Callable[[Tensor], Tensor]
Cell = Callable[..., tuple[Tensor, ...]]
"""From a direction's number, the projected input of one step and the states, to the new states."""

# Each function, and the defaults of its alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (G.relu, ()),
    "tanh": (G.tanh, ()),
    "sigmoid": (G.sigmoid, ()),
    "softsign": (elementwise.softsign, ()),
    "softplus": (G.softplus, ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: G.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (elementwise.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (elementwise.leaky_relu, (0.01,)),
    "thresholdedrelu": (elementwise.thresholded_relu, (1.0,)),
    "elu": (elementwise.elu, (1.0,)),
}


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> Iterator[Activation]:
    """Only the functions that have an alpha or a beta use one up."""
    given = iter(alphas or ()), iter(betas or ())

    def bound(function: Callable[..., Tensor], usual: tuple[float, ...]) -> Activation:
        numbers = list(map(next, given, usual))
        return lambda x: function(x, *numbers)

    for name in names:
        require(name.lower() in _ACTIVATIONS, f"the activation {name!r} is unknown.")
        yield bound(*_ACTIVATIONS[name.lower()])


def _clipped(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else G.clip(x, -clip, clip)


def _times(x: Tensor, weights: Tensor) -> Tensor:
    return G.matmul(x, G.transpose(weights))


def _biases(b: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the inputs, and those of the state."""
    both = wide(np.zeros((w.shape[0], 2 * w.shape[1]), w.dtype) if b is None else b)
    first, second = G.split(both, [w.shape[1]] * 2, 1)
    return first, second


def _unrolled(
    cell: Cell,
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    lengths: Tensor,
    initial: Sequence[Tensor],
    hidden: int,
    direction: Direction,
    layout: bool,
) -> tuple[Tensor, ...]:
    """All the outputs, and then the last of each state."""

    def swapped(value: Tensor) -> Tensor:
        return G.transpose(value, (1, 0, 2)) if layout else value

    inputs, steps = wide(swapped(x)), {"forward": [1], "reverse": [-1]}.get(direction, [1, -1])
    (times, batch, _), zeros = inputs.shape, np.zeros((inputs.shape[1], hidden), inputs.dtype)
    require(w.shape[0] == len(steps), f"W has the shape {w.shape}, for the direction {direction}.")
    ends = np.full((batch, 1), times) if lengths is None else G.reshape(lengths, (batch, 1))
    outputs, finals = [], []
    for d, step in enumerate(steps):
        projected = _times(inputs, wide(w[d])) + bias[d]
        states = tuple(zeros if s is None else wide(swapped(s)[d]) for s in initial)
        ys = []
        for t in range(times)[::step]:
            new = cell(d, projected[t], *states)
            ys.append(select(t < ends, new[0], zeros))
            states = tuple(select(t < ends, *pair) for pair in zip(new, states, strict=True))
        outputs.append(G.stack(ys[::step]) if ys else np.zeros((0, batch, hidden), zeros.dtype))
        finals.append([select(ends > 0, s, zeros) for s in states])
    y = G.transpose(G.stack(outputs, 1), (2, 0, 1, 3) if layout else range(4))
    lasts = (swapped(G.stack(each)) for each in zip(*finals, strict=True))
    return tuple(G.cast(result, x.dtype) for result in (y, *lasts))


def _hidden(r: Tensor, gates: int, hidden_size: int | None) -> int:
    hidden: int = r.shape[-1] if hidden_size is None else hidden_size
    require(
        r.shape[1:] == (gates * hidden, hidden), f"R has the shape {r.shape} for {hidden} units."
    )
    return hidden


@converts("RNN", since=7)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor = None,
    lengths: Tensor = None,
    initial_h: Tensor = None,
    *,
    direction: Direction,
    activations: list[str],
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: bool = False,
) -> tuple[Tensor, ...]:
    functions = list(_activations(activations, activation_alpha, activation_beta))
    hidden, weights = _hidden(r, 1, hidden_size), _each_direction(r)

    def cell(d: int, given: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        return (functions[d](_clipped(given + _times(h, weights[d]), clip)),)

    bias = G.add(*_biases(b, w))
    return _unrolled(cell, x, w, bias, lengths, [initial_h], hidden, direction, layout)


@converts("GRU", since=7)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor = None,
    lengths: Tensor = None,
    initial_h: Tensor = None,
    *,
    direction: Direction,
    linear_before_reset: bool,
    activations: Sequence[str] = ("sigmoid", "tanh") * 2,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: bool = False,
) -> tuple[Tensor, ...]:
    functions = list(_activations(activations, activation_alpha, activation_beta))
    hidden, (outer, inner) = _hidden(r, 3, hidden_size), _biases(b, w)
    parts = [2 * hidden, hidden]
    gate_weights, new_weights = map(_each_direction, G.split(r, parts, 1))
    gate_bias, new_bias = map(_each_direction, G.split(inner, parts, 1))

    def cell(d: int, given: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        (f, g), (for_gates, for_new) = functions[2 * d : 2 * d + 2], G.split(given, parts, 1)
        gates = f(_clipped(for_gates + _times(h, gate_weights[d]) + gate_bias[d], clip))
        update, reset = gates[:, :hidden], gates[:, hidden:]
        recalled = _times(h if linear_before_reset else reset * h, new_weights[d]) + new_bias[d]
        new = g(_clipped(for_new + (reset * recalled if linear_before_reset else recalled), clip))
        return ((1 - update) * new + update * h,)

    return _unrolled(cell, x, w, outer, lengths, [initial_h], hidden, direction, layout)


@converts("LSTM", since=7)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor = None,
    lengths: Tensor = None,
    initial_h: Tensor = None,
    initial_c: Tensor = None,
    peepholes: Tensor = None,
    *,
    direction: Direction,
    input_forget: bool,
    activations: Sequence[str] = ("sigmoid", "tanh", "tanh") * 2,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: bool = False,
) -> tuple[Tensor, ...]:
    functions = list(_activations(activations, activation_alpha, activation_beta))
    hidden, weights = _hidden(r, 4, hidden_size), _each_direction(r)

    def cell(d: int, given: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        f, g, squash = functions[3 * d : 3 * d + 3]
        sums = G.split(given + _times(h, weights[d]), [hidden] * 4, 1)

        def gate(n: int, seen: Tensor) -> Tensor:
            """The input, output and forget gates are 0, 1 and 2."""
            if peepholes is None:
                return f(_clipped(sums[n], clip))
            return f(_clipped(sums[n] + seen * wide(peepholes[d, n * hidden :][:hidden]), clip))

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(_clipped(sums[3], clip))
        return gate(1, c) * squash(c), c

    bias, initial = G.add(*_biases(b, w)), [initial_h, initial_c]
    return _unrolled(cell, x, w, bias, lengths, initial, hidden, direction, layout)


def _each_direction(x: Tensor) -> list[Any]:
    """Read-only, so that every step shares the one array."""
    whole = wide(x)
    shared = read_only(whole) if isinstance(whole, np.ndarray) else whole
    return [shared[d] for d in range(x.shape[0])]
