"""Kinds of values. Each is a function of a generator, a shape and a dtype."""

import math

import numpy as np

INFINITIES = [math.inf, -math.inf]
SPECIAL = [0.0, -0.0, math.nan, *INFINITIES]
TIES = [0.5, -0.5, 1.5, -1.5, 2.5, -2.5, 1, -1, 2, 3, -3]


def ordinary(rng, shape, dtype):
    """Numbers near 1 in size. Half of the arrays are coarse, so that their elements tie."""
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(-6 if dtype.kind == "i" else 0, 7, shape), dtype)
    x = rng.standard_normal(shape)
    return np.asarray(np.round(x * 2) / 2 if rng.random() < 0.5 else x, dtype)


def extremes(dtype):
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return [low, low + 1, high, high - 1, high // 2, high // 2 + 2, 0, 1]
    info = np.finfo(dtype)
    ends = [info.max, info.tiny, info.smallest_subnormal, info.eps, 1 + info.eps, 1 - info.epsneg]
    sizes = [*ends, np.sqrt(info.max) * 2, 0.5 - info.epsneg / 2, 1 / info.eps, 1e-3, 20, 100, 1000]
    return [sign * float(x) for x in sizes for sign in (1, -1)]


def sprinkled(edges, base=ordinary):
    """Mixes some of `edges(dtype)` into most arrays: one or two, or many."""

    def draw(rng, shape, dtype):
        x = base(rng, shape, dtype)
        if dtype.kind == "b" or not (chosen := edges(dtype)):
            return x
        share = rng.choice([0, 1 / max(x.size, 2), 0.15, 0.6])
        return np.where(rng.random(shape) < share, rng.choice(np.array(chosen, dtype), shape), x)

    return draw


def with_floats(edges, base=ordinary):
    return sprinkled(lambda dtype: edges * (dtype.kind == "f"), base)


finite = sprinkled(lambda dtype: extremes(dtype) + [*TIES, 0.0, -0.0] * (dtype.kind == "f"))
anything = with_floats(SPECIAL, finite)
ordered = with_floats(INFINITIES, finite)
"""For operators that compare, where ONNX does not say how NaN ranks."""
summable = with_floats(SPECIAL)
"""For sums and products, where the order of the terms decides whether extremes overflow."""


def between(low, high):
    """Uniform, with both ends. Half of the arrays of floats hold only eighths of the range."""

    def draw(rng, shape, dtype):
        if dtype.kind in "iu":
            return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
        unit = rng.integers(0, 9, shape) / 8 if rng.random() < 0.5 else rng.random(shape)
        return np.asarray(low + (high - low) * unit, dtype)

    return draw


def whole_range(rng, shape, dtype):
    return between(np.iinfo(dtype).min, np.iinfo(dtype).max)(rng, shape, dtype)


def one_of(*choices):
    return lambda rng, shape, dtype: np.asarray(rng.choice(np.array(choices, dtype), shape))


def in_any_layout(rng, x):
    """The same values: as they are, transposed in memory, with gaps, or backwards."""
    if not x.ndim or not (how := rng.integers(4)):
        return x
    if how == 1:
        return np.asfortranarray(x)
    return np.repeat(x, 2, -1)[..., ::2] if how == 2 else np.flip(np.flip(x).copy())
