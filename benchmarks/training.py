"""Steps of training against PyTorch, JAX and HIPS autograd, and tuned gradients against PyTorch.

A step is the loss, its gradients and a plain descent, written once for every library.
"""

import tempfile
import time
from pathlib import Path

import numpy as np

import loopwright as lw
from benchmarks.timing import median_seconds
from loopwright import ops, te

COLUMNS = [
    "step",
    "lw.jit, ms",
    "over PyTorch eager",
    "over jax.jit",
    "log in the step",
    "log in the loss",
    "two calls, s",
    "eager over autograd",
]
GRADIENT_COLUMNS = ["gradients of", "PyTorch, ms", "untuned", "tuned"]

_RNG = np.random.default_rng(0)
_RATE = 1e-3


def _normal(*shape, scale=1.0):
    return _RNG.standard_normal(shape, np.float32) * np.float32(scale)


def mlp(width, layers=50, batch=128):
    def loss(xp, params, x, y):
        for w, b in zip(params[::2], params[1::2], strict=True):
            x = xp.tanh(x @ w + b)
        return ((x - y) ** 2).mean()

    shapes = [(width, width), (width,)] * layers
    params = [_normal(*x, scale=width**-0.5 if len(x) > 1 else 0.01) for x in shapes]
    return loss, params, (_normal(batch, width), _normal(batch, width))


def rnn(hidden, steps=30, batch=64, features=32):
    def loss(xp, params, xs, y):
        into, around, bias, out = params
        state = xp.tanh(xs[0] @ into + bias)
        for t in range(1, steps):
            state = xp.tanh(xs[t] @ into + state @ around + bias)
        return ((state @ out - y) ** 2).mean()

    shapes = [(features, hidden), (hidden, hidden), (hidden,), (hidden, 10)]
    params = [_normal(*shape, scale=shape[0] ** -0.5) for shape in shapes]
    return loss, params, (_normal(steps, batch, features), _normal(batch, 10))


def lstm(hidden, steps=20, batch=32):
    def loss(xp, params, xs, y):
        into, around, bias = params
        state = cell = y * 0
        for t in range(steps):
            z = xs[t] @ into + state @ around + bias
            i, f, o = (1 / (1 + xp.exp(-z[:, n * hidden : (n + 1) * hidden])) for n in range(3))
            cell = f * cell + i * xp.tanh(z[:, 3 * hidden :])
            state = o * xp.tanh(cell)
        return ((state - y) ** 2).mean()

    shapes = [(hidden, 4 * hidden), (hidden, 4 * hidden), (4 * hidden,)]
    params = [_normal(*shape, scale=shape[0] ** -0.5) for shape in shapes]
    return loss, params, (_normal(steps, batch, hidden), _normal(batch, hidden))


def transformer(width, heads=4, length=64, batch=8):
    def loss(xp, params, x, y):
        for n in range(0, len(params), 6):
            *inner, mix, up, down = params[n : n + 6]
            z = x / xp.sqrt((x * x).mean(-1)[..., None] + 1e-5)
            q, k, v = (xp.swapaxes((z @ w).reshape(batch, length, heads, -1), 1, 2) for w in inner)
            powers = xp.exp(q @ xp.swapaxes(k, 2, 3) / width)
            mixed = powers / powers.sum(-1)[..., None] @ v
            x = x + xp.swapaxes(mixed, 1, 2).reshape(x.shape) @ mix
            x = x + xp.tanh(x @ up) @ down
        return ((x - y) ** 2).mean()

    shapes = [*[(width, width)] * 4, (width, 4 * width), (4 * width, width)] * 2
    params = [_normal(*shape, scale=shape[0] ** -0.5) for shape in shapes]
    return loss, params, (_normal(batch, length, width), _normal(batch, length, width))


STEPS = {
    "MLP, 50 layers of 64": lambda: mlp(64),
    "MLP, 50 layers of 1024": lambda: mlp(1024),
    "RNN, 30 steps of 64": lambda: rnn(64),
    "RNN, 30 steps of 512": lambda: rnn(512),
    "LSTM, 20 steps of 128": lambda: lstm(128),
    "transformer, 2 layers of 128": lambda: transformer(128),
}


def step_by(loss, grad, xp):
    def step(params, *data):
        gradients = grad(lambda own: loss(xp, own, *data))(params)
        return [p - _RATE * g for p, g in zip(params, gradients, strict=True)]

    return step


def with_a_log(function, log):
    """The same function, whose Python `lw.jit` cannot skip."""

    def logged(*args):
        log.append("called")
        return function(*args)

    return logged


def _contenders(loss, params, data):
    import autograd
    import autograd.numpy
    import jax
    import torch

    tensors = [torch.tensor(x, requires_grad=True) for x in params]
    torch_data, descent = list(map(torch.tensor, data)), torch.optim.SGD(tensors, _RATE)

    def torch_step():
        descent.zero_grad()
        loss(torch, tensors, *torch_data).backward()
        descent.step()

    ours, theirs = step_by(loss, lw.grad, lw.numpy), jax.jit(step_by(loss, jax.grad, jax.numpy))
    logged = lw.jit(with_a_log(ours, []))
    inner = lw.jit(step_by(with_a_log(loss, []), lw.grad, lw.numpy))
    compiled, on_jax = lw.jit(ours), jax.tree.map(jax.numpy.asarray, (params, *data))
    arrays = [[lw.numpy.array(x) for x in params], *map(lw.numpy.array, data)]
    return {
        "jit": lambda: compiled(*arrays),
        "logged": lambda: logged(*arrays),
        "inner": lambda: inner(*arrays),
        "jax": lambda: jax.block_until_ready(theirs(*on_jax)),
        "torch": torch_step,
        "eager": lambda: ours(*arrays),
        "autograd": lambda: step_by(loss, autograd.grad, autograd.numpy)(params, *data),
    }


def rows(words, rounds):
    for name in (name for name in STEPS if any(word in name for word in words)):
        loss, params, data = STEPS[name]()
        calls, start = _contenders(loss, params, data), time.perf_counter()
        calls["jit"](), calls["jit"]()
        took, wanted = time.perf_counter() - start, calls["jax"]()
        for own in (calls[x]() for x in ("jit", "eager", *["logged", "inner"] * 3)):
            for new, expected, old in zip(own, map(np.asarray, wanted), params, strict=True):
                allowed = 1e-3 * np.abs(expected - old).max() + 2e-7 * np.abs(old).max()
                assert np.abs(np.asarray(new) - expected).max() <= allowed
        t = median_seconds(calls, rounds)
        ratios = (f"{t[peer] / t['jit']:.2f}" for peer in ("torch", "jax"))
        eager = f"{t['autograd'] / t['eager']:.2f}"
        yield [
            name,
            f"{t['jit'] * 1e3:.2f}",
            *ratios,
            *(f"{t['torch'] / t[own]:.2f}" for own in ("logged", "inner")),
            f"{took:.1f}",
            eager,
        ]


def gradient_rows(words, seconds, rounds):
    import torch

    def conv(**options):
        return lambda x, w: ops.conv(x, w, **options), lambda x, w: torch.conv2d(x, w, **options)

    cases = {
        "matmul 1024x1024x1024": (ops.matmul, torch.matmul, (1024, 1024), (1024, 1024)),
        "matmul 128x768x3072": (ops.matmul, torch.matmul, (128, 768), (768, 3072)),
        "conv 64-64 56x56 3x3": (*conv(padding=1), (1, 64, 56, 56), (64, 64, 3, 3)),
        "conv 128-128 28x28 3x3, batch 8": (*conv(padding=1), (8, 128, 28, 28), (128, 128, 3, 3)),
        "conv 64-128 56x56 3x3/2": (*conv(padding=1, stride=2), (1, 64, 56, 56), (128, 64, 3, 3)),
    }
    for name, (ours, theirs, *shapes) in cases.items():
        if any(word in name for word in words):
            yield [name, *_race_gradients(ours, theirs, shapes, seconds, rounds)]


def _race_gradients(ours, theirs, shapes, seconds, rounds):
    import torch

    output = ours(*(inputs := [te.placeholder(shape) for shape in shapes]))
    args = [*inputs, head := te.placeholder(output.shape), *te.gradient(output, inputs, head)]
    arrays = [_normal(*x.shape) for x in args]
    with tempfile.TemporaryDirectory() as folder:
        kernels = {"untuned": lw.compile(args, log=(log := Path(folder, "log.jsonl")))}
        if seconds:
            kernels["tuned"] = lw.autotune.tune(
                args, seconds=seconds, log=log, progress=False
            ).build()
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays[:2]]
    result, weights = theirs(*tensors), torch.tensor(arrays[2])
    calls = {key: lambda f=f: f(*arrays) for key, f in kernels.items()}
    calls["peer"] = lambda: torch.autograd.grad(result, tensors, weights, retain_graph=True)
    for key in kernels:
        calls[key]()
        for got, wanted in zip(arrays[3:], calls["peer"](), strict=True):
            assert np.abs(got - wanted.numpy()).max() <= 1e-4 * wanted.abs().max()
    times = median_seconds(calls, rounds)
    return [f"{times['peer'] * 1e3:.2f}", *(f"{times['peer'] / times[key]:.2f}" for key in kernels)]
