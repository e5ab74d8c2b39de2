"""The strides and the values of operands."""

import copy
import math

import torch

FLOATS = [torch.float32] * 5 + [torch.float64, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *FLOATS, *INTEGERS, torch.int64, torch.bool]

# What the draws of one call are like, in order. The first has the values of the sample itself.
KINDS = ["sample", "plain", "ties", "zeros", "one edge", "infinities", "edges", "extremes"]


class Kept:
    """A tensor, such as one of indices, whose values every draw keeps."""

    def __init__(self, tensor):
        self.tensor = tensor


class Operand:
    def __init__(self, sample, is_kept, layout, order, needs_gradient):
        self.sample, self.is_kept, self.needs_gradient = sample, is_kept, needs_gradient
        self._layout, self._order = layout, order

    @staticmethod
    def of(given, rng, is_trained, is_strided):
        is_kept = isinstance(given, Kept)
        sample = (given.tensor if is_kept else given).detach()
        layout = rng.choice(["contiguous"] * 4 + ["permuted"] * 2 + ["sliced", "expanded"])
        if not (is_strided and sample.ndim and sample.numel()) or (
            is_kept and layout == "expanded"
        ):
            layout = "contiguous"
        order = rng.sample(range(sample.ndim), sample.ndim)
        needs_gradient = is_trained and sample.is_floating_point() and not is_kept
        return Operand(sample, is_kept, layout, order, needs_gradient)

    def drawn(self, kind, rng):
        if kind == "sample" or self.is_kept:
            return self.sample
        return drawn(self.sample.shape, self.sample.dtype, kind, rng)

    def resized(self, sizes):
        """This operand with some extents replaced, by repeating the elements of its sample."""
        grown = copy.copy(self)
        for axis, n in enumerate(self.sample.shape):
            if n in sizes:
                grown.sample = grown.sample.index_select(axis, torch.arange(sizes[n]) % n)
        return grown

    def laid_out(self, values):
        """A new tensor with this operand's strides."""
        x, order = values.clone(memory_format=torch.contiguous_format), self._order
        if self._layout == "permuted":
            x = torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)
        elif self._layout == "sliced":
            pairs = torch.stack([torch.zeros_like(x), x], order[0] + 1)
            x = pairs.select(order[0] + 1, 1)
        elif self._layout == "expanded":
            x = x.narrow(order[0], 0, 1).clone().expand(x.shape)
        return x.detach().requires_grad_(self.needs_gradient)

    def __repr__(self):
        dtype = str(self.sample.dtype).removeprefix("torch.")
        layout = "" if self._layout == "contiguous" else f" {self._layout}"
        return f"<{dtype}{list(self.sample.shape)}{layout}>"


def drawn(shape, dtype, kind, rng):
    generator = torch.Generator().manual_seed(rng.randrange(2**32))

    def among(choices):
        return choices[torch.randint(len(choices), shape, generator=generator)]

    if dtype is torch.bool:
        return torch.rand(shape, generator=generator) < rng.choice([0, 0.2, 0.5, 0.5, 0.8, 1])
    if dtype.is_floating_point:
        scale = rng.choice([0.3, 1, 1, 3, 10])
        values = (torch.randn(shape, generator=generator, dtype=torch.float64) * scale).to(dtype)
        values = values.abs() if rng.random() < 0.25 else values
    else:
        values = among(torch.tensor([n for n in range(-9 * dtype.is_signed, 10) if n], dtype=dtype))
    if kind == "plain" or not values.numel():
        return values
    edges = among(torch.tensor(_edges(dtype, kind), dtype=dtype))
    share = {"ties": 1, "one edge": 0.7 / values.numel()}.get(kind) or rng.choice([0.05, 0.3, 0.7])
    return torch.where(torch.rand(shape, generator=generator) < share, edges, values)


def _edges(dtype, kind):
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        low, high = info.min, info.max
        small = [1, 2, -1, -2] if low else [1, 2, 3]
        extremes = [low or 1, low + 1, high, high - 1, high // 2 + 1, info.bits, *small]
        return {"ties": small, "zeros": [0], "extremes": extremes}.get(kind, [0, *small, 100])
    info = torch.finfo(dtype)
    halves = [n / 2 for n in range(-6, 7)]
    sizes = [info.max, info.max / 3, info.max**0.5 * 2, info.tiny, info.tiny / 4, info.tiny**0.5]
    sizes += [info.eps, 1 + info.eps, 1 - info.eps / 2, 1 / info.eps, 20, 88.5, 100, 710, 1024]
    return {
        "ties": halves,
        "zeros": [0.0, -0.0],
        "infinities": [math.inf, -math.inf],
        "one edge": [math.nan, math.nan, math.inf, -math.inf],
        "edges": [math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1],
        "extremes": [sign * size for size in sizes for sign in (1, -1)],
        "wide": [sign * size for size in (1e-3, 0.03, 20, 100) for sign in (1, -1)],
    }[kind]
