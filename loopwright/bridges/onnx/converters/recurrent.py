"""Converters for RNN, GRU and LSTM. They project all inputs at once, and scan over time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, linear, require, require_shape, wide
from loopwright.bridges.onnx.converters import elementwise
from loopwright.bridges.onnx.converters.operands import select
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.bridges.onnx.program import read_only

Activation = Callable[[Tensor], Tensor]
Results = tuple[Tensor, ...]
Cell = Callable[..., Results]
"""One time step: maps the direction's index, the projected input and the states to new states."""
Projection = Callable[[int, Tensor, Tensor], Tensor]
"""Maps the direction's index, the inputs of all time steps and a bias to the projected inputs."""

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


@dataclass(frozen=True)
class RecurrentAttributes:
    """The attributes that RNN, GRU and LSTM share."""

    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    activations: list[str] | None = None
    activation_alpha: list[float] | None = None
    activation_beta: list[float] | None = None
    clip: float | None = None
    hidden_size: int | None = None
    layout: bool = False  # whether the batch axis comes first

    def functions(self, *default: str) -> Iterator[Activation]:
        """Yields the activations of each direction. Each takes the next alpha and beta it needs."""
        given = iter(self.activation_alpha or ()), iter(self.activation_beta or ())

        def bound(function: Callable[..., Tensor], usual: tuple[float, ...]) -> Activation:
            numbers = list(map(next, given, usual))
            return lambda x: function(x, *numbers)

        for name in default * 2 if self.activations is None else self.activations:
            require(name.lower() in _ACTIVATIONS, f"the activation {name!r} is unknown.")
            yield bound(*_ACTIVATIONS[name.lower()])

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else G.clip(x, -self.clip, self.clip)

    def units(self, given: RecurrentOperands, gates: int) -> int:
        """Returns the hidden size, after checking it and the direction against the weights."""
        w, r, directions = given.w.shape, given.r.shape, 1 + (self.direction == "bidirectional")
        size: int = r[-1] if self.hidden_size is None else self.hidden_size
        require_shape(r[1:], (gates * size, size), f"R has the shape {r} for {size} units.")
        for name, shape in (("W", w), ("R", r)):
            problem = f"{name} has the shape {shape}, for the direction {self.direction}."
            require_shape(shape[:1], (directions,), problem)
        require_shape(w[1:2], r[1:2], f"W has the shape {w} for {size} units.")
        if given.peepholes is not None:
            problem = f"P has the shape {given.peepholes.shape} for {size} units."
            require_shape(given.peepholes.shape, (directions, 3 * size), problem)
        return size


class RecurrentOperands(NamedTuple):
    """The inputs of RNN, GRU and LSTM. Only LSTM has the last two."""

    x: Tensor
    w: Tensor
    r: Tensor
    b: Tensor = None
    lengths: Tensor = None
    initial_h: Tensor = None
    initial_c: Tensor = None
    peepholes: Tensor = None

    def biases(self) -> list[Tensor]:
        """Splits `b` into the bias of the input and the bias of the state. The default is zeros."""
        directions, rows = self.w.shape[:2]
        both = G.full((directions, 2 * rows), 0, self.w.dtype) if self.b is None else self.b
        return G.split(wide(both), [rows, rows], 1)

    def project(self, d: int, inputs: Tensor, bias: Tensor) -> Tensor:
        return linear(inputs, wide(self.w[d]), bias)


def _scanned(
    project: Projection,
    cell: Cell,
    given: RecurrentOperands,
    bias: Tensor,
    layer: RecurrentAttributes,
    *initial: Tensor,
) -> Results:
    """Applies `cell` to each time step. Returns the stacked outputs, then the final states."""
    x, lengths, hidden = given.x, given.lengths, given.r.shape[-1]
    direction, layout = layer.direction, layer.layout

    def swapped(value: Tensor) -> Tensor:
        return G.transpose(value, (1, 0, 2)) if layout else value

    inputs, steps = wide(swapped(x)), {"forward": [1], "reverse": [-1]}.get(direction, [1, -1])
    times, batch, _ = inputs.shape
    zeros = G.full((batch, hidden), 0, inputs.dtype)
    ends = None if lengths is None else G.reshape(lengths, (batch, 1))

    def advance(d: int, states: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        new = list(cell(d, rows[0], *states))
        if ends is None:
            return new, new[0]
        is_inside = G.less(rows[1], ends)
        kept = [G.where(is_inside, *pair) for pair in zip(new, states, strict=True)]
        return kept, G.where(is_inside, new[0], 0)

    outputs, finals = [], []
    for d, step in enumerate(steps):
        rows = [project(d, inputs, bias[d]), *[G.arange(times)] * (ends is not None)]
        states = [zeros if s is None else _fitted(wide(swapped(s)[d]), zeros) for s in initial]
        states, ys = G.scan(partial(advance, d), states, rows, reverse=step < 0)
        outputs.append(ys)
        finals.append([select(G.less(0, times if ends is None else ends), s, 0) for s in states])
    y = G.transpose(G.stack(outputs, 1), (2, 0, 1, 3) if layout else range(4))
    lasts = (swapped(G.stack(each)) for each in zip(*finals, strict=True))
    return tuple(G.cast(result, x.dtype) for result in (y, *lasts))


def _fitted(state: Tensor, zeros: Tensor) -> Tensor:
    """Refuses a first state of another shape, which would broadcast."""
    problem = f"a first state has the shape {state.shape}, and not {zeros.shape}."
    require_shape(state.shape, zeros.shape, problem)
    return state


@converts("RNN", since=7)
def rnn(*operands: Tensor, layer: RecurrentAttributes) -> Results:
    given, functions = RecurrentOperands(*operands), list(layer.functions("tanh"))
    _, weights = layer.units(given, 1), _each_direction(given.r)

    def cell(d: int, projected: Tensor, h: Tensor) -> Results:
        return (functions[d](layer.clipped(projected + linear(h, weights[d]))),)

    return _scanned(given.project, cell, given, G.add(*given.biases()), layer, given.initial_h)


@converts("GRU", since=7)
def gru(*operands: Tensor, layer: RecurrentAttributes, linear_before_reset: bool) -> Results:
    given, functions = RecurrentOperands(*operands), list(layer.functions("sigmoid", "tanh"))
    hidden, (outer, inner) = layer.units(given, 3), given.biases()
    parts = [2 * hidden, hidden]
    gate_weights, new_weights = map(_each_direction, G.split(given.r, parts, 1))
    gate_bias, new_bias = map(_each_direction, G.split(inner, parts, 1))

    def cell(d: int, projected: Tensor, h: Tensor) -> Results:
        (f, g), (for_gates, for_new) = functions[2 * d : 2 * d + 2], G.split(projected, parts, 1)
        gates = f(layer.clipped(for_gates + linear(h, gate_weights[d]) + gate_bias[d]))
        update, reset = gates[:, :hidden], gates[:, hidden:]
        recurrent = linear(h if linear_before_reset else reset * h, new_weights[d], new_bias[d])
        new = g(layer.clipped(for_new + (reset * recurrent if linear_before_reset else recurrent)))
        return ((1 - update) * new + update * h,)

    return _scanned(given.project, cell, given, outer, layer, given.initial_h)


@converts("LSTM", since=7)
def lstm(*operands: Tensor, layer: RecurrentAttributes, input_forget: bool) -> Results:
    given = RecurrentOperands(*operands)
    weights = _each_direction(given.r)
    return lstm_with(given.project, lambda d, h: linear(h, weights[d]), given, layer, input_forget)


def lstm_with(
    project: Projection,
    recur: Callable[[int, Tensor], Tensor],
    given: RecurrentOperands,
    layer: RecurrentAttributes,
    input_forget: bool,
) -> Results:
    """Runs an LSTM, given its two products: `project` for W, and `recur(d, h)` for R."""
    hidden, functions = layer.units(given, 4), list(layer.functions("sigmoid", "tanh", "tanh"))

    def cell(d: int, projected: Tensor, h: Tensor, c: Tensor) -> Results:
        f, g, squash = functions[3 * d : 3 * d + 3]
        sums = G.split(projected + recur(d, h), [hidden] * 4, 1)

        def gate(n: int, state: Tensor) -> Tensor:
            """Returns the input gate (0), the output gate (1) or the forget gate (2)."""
            total = sums[n]
            if given.peepholes is not None:
                total = total + state * wide(given.peepholes[d, n * hidden :][:hidden])
            return f(layer.clipped(total))

        input_gate, new = gate(0, c), g(layer.clipped(sums[3]))
        c = (1 - input_gate if input_forget else gate(2, c)) * c + input_gate * new
        return gate(1, c) * squash(c), c

    bias = G.add(*given.biases())
    return _scanned(project, cell, given, bias, layer, given.initial_h, given.initial_c)


def _each_direction(x: Tensor) -> list[Any]:
    """Splits weights by direction. They are made read-only, so that no time step copies them."""
    whole = wide(x)
    shared = read_only(whole) if isinstance(whole, np.ndarray) else whole
    return [shared[d] for d in range(x.shape[0])]
