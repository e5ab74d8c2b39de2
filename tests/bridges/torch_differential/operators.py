"""Calls with random sizes and attributes, and those that OpInfo's samples do not reach.

Each function takes a `random.Random`, and gives a function with its arguments and keywords.
"""

import functools
import math

import torch
from torch.nn import functional as F

from tests.bridges.torch_differential.values import DTYPES, FLOATS, Kept, drawn

aten = torch.ops.aten

OPERATORS = {}  # by name, a function and how often it is drawn in each round


def operator(weight):
    def register(function):
        OPERATORS[f"any_{function.__name__}"] = function, weight
        return function

    return register


def _tensor(rng, shape, dtype):
    return drawn(tuple(shape), dtype, "plain", rng)


def _shape(rng, least_rank=0, least=0):
    """One axis may be longer than a few vectors."""
    sizes = [least, *[1, 2, 3, 4, 5, 7] * 4]
    shape = [rng.choice(sizes) or least for _ in range(rng.randint(least_rank, 4))]
    if shape and rng.random() < 0.5:
        shape[rng.randrange(len(shape))] = rng.choice([16, 17, 33, 64, 70])
    return shape


def _broadcasting(rng, shape):
    return [rng.choice([n, n, n, 1]) for n in shape[rng.choice([0, 0, 1, 4]) :]]


def _each(rng, count, low, high):
    return [rng.randint(low, high) for _ in range(count)]


def _flag(rng):
    return rng.random() < 0.5


def _number(rng):
    whole = [0, 1, -1, 2, -2, 3, 4, 7, 200, -129, 70_000, 2**40, True]
    return rng.choice([*whole, 0.0, -0.0, 0.5, -0.5, 0.3, 1.0, 2.0, -2.5, math.inf, math.nan, 1e39])


_BINARY = [
    "add",
    "sub",
    "mul",
    "div",
    "fmod",
    "remainder",
    "pow",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "bitwise_left_shift",
    "bitwise_right_shift",
    "__lshift__",
    "__rshift__",
]


@operator(25)
def pair(rng):
    name = rng.choice(
        [*_BINARY, *["maximum", "minimum", "fmax", "fmin", "atan2", "logical_and", "div", "div"]]
    )
    shape, first = _shape(rng), rng.choice(DTYPES)
    dtypes = first, rng.choice([first, *DTYPES[::3]])
    options = {"rounding_mode": rng.choice(["floor", "trunc"])} if name == "div" else {}
    operands = [_tensor(rng, _broadcasting(rng, shape), x) for x in dtypes]
    return _by_name, (name, *operands), options


@operator(30)
def with_number(rng):
    name = rng.choice([*_BINARY, "div", "div", "pow", "pow", "clamp_min", "clamp_max", "rsub"])
    is_bitwise = "bitwise" in name or "shift" in name
    x = _tensor(rng, _shape(rng), rng.choice(DTYPES[-7:] if is_bitwise else DTYPES))
    number = rng.choice([0, 1, 3, 7, 9, 40, -1]) if is_bitwise else _number(rng)
    options = {"rounding_mode": rng.choice(["floor", "trunc"])} if name == "div" else {}
    if name == "div" and rng.random() < 0.3:
        options = {}
    if _flag(rng) and hasattr(getattr(aten, name), "Scalar"):
        name += ".Scalar_mode" if options else ".Scalar"
    operands = (number, x) if name == "pow.Scalar" else (x, number)
    return _by_name, (name, *operands), options


def _by_name(name, *args, **kwargs):
    return functools.reduce(getattr, name.split("."), aten)(*args, **kwargs)


@operator(4)
def conversion(rng):
    x, dtype = _tensor(rng, _shape(rng), rng.choice(DTYPES)), rng.choice(DTYPES)
    dtype = rng.choice([*FLOATS, torch.bool]) if x.is_floating_point() else dtype
    if x.dtype.itemsize == dtype.itemsize > 2 and _flag(rng):
        return (lambda x, dtype: x.view(dtype).clone()), (x, dtype), {}
    return rng.choice([torch.ops.prims.convert_element_type, torch.Tensor.to]), (x, dtype), {}


@operator(2)
def bitcast(rng):
    dtypes = rng.choice([(torch.float32, torch.int32), (torch.float64, torch.int64)])
    return (lambda x: x.view(dtypes[1]) >> 1), (_tensor(rng, _shape(rng), dtypes[0]),), {}


@operator(1)
def multiply_add(rng):
    shape = _shape(rng)
    return torch.ops.prims.fma, [_tensor(rng, shape, torch.float32) for _ in range(3)], {}


@operator(3)
def into_new_memory(rng):
    x = _tensor(rng, _shape(rng, 1), rng.choice(DTYPES))
    strides = torch.empty_permuted(x.shape, rng.sample(range(x.ndim), x.ndim)).stride()

    def function(x):
        made = torch.empty(x.shape), torch.empty_like(x), torch.empty_strided(x.shape, strides)
        literal = torch.tensor([1, 2]).expand(*x.shape[:-1], 2)
        copies = [y.copy_(x) for y in (*made, x.new_empty_strided(x.shape, strides))]
        return copies, torch.cat([x, literal], -1)

    return function, (x,), {}


@operator(20)
def view(rng):
    """A view alone compiles nothing, so it is copied."""
    x = _tensor(rng, _shape(rng, 2, 1), rng.choice(DTYPES))
    a, b = rng.sample(range(-x.ndim, 0), 2)
    size = x.shape[a]
    name, *args = rng.choice(
        [
            ("slice", a, *_each(rng, 2, -size - 1, size + 1), rng.randint(1, 3)),
            ("select", a, rng.randrange(-size, size)),
            ("diagonal", rng.randint(-3, 3), a, b),
            ("unfold", a, rng.randint(1, size), rng.randint(1, 3)),
            ("split", rng.randint(-(-size // 4), size), a),
            ("as_strided", [size, 2], _each(rng, 2, 0, 2)),
            ("transpose", a, b),
            ("unsqueeze", a),
            ("expand", [2, *x.shape]),
            ("reshape", rng.sample(x.shape, x.ndim)),
            ("squeeze", *rng.choice([[], [a], [[a, b]]])),
            ("alias",),
        ]
    )

    def copied(name, *args):
        views = _by_name(name, *args)
        return [y.clone() for y in (views if isinstance(views, list) else [views])]

    return copied, (name, x, *args), {}


@operator(25)
def reduction(rng):
    names = "sum mean prod amax amin argmax argmin max min any var var_mean logsumexp cumsum"
    name = rng.choice([*names.split(), "softmax", "log_softmax"])
    x = _tensor(rng, _shape(rng, 1), rng.choice(DTYPES))
    axes = rng.sample(range(-x.ndim, 0), rng.randint(1, x.ndim))
    takes_several = name in ["sum", "mean", "amax", "amin", "any", "var", "var_mean", "logsumexp"]
    options = {} if name in ("cumsum", "softmax", "log_softmax") else {"keepdim": _flag(rng)}
    return _by_name, (name, x, axes if takes_several else axes[0]), options


@operator(12)
def indexing(rng):
    x = _tensor(rng, _shape(rng, 1, 1), rng.choice(DTYPES))
    axis = rng.randrange(x.ndim)
    shape = [rng.randint(1, n + 2 * (d == axis)) for d, n in enumerate(x.shape)]
    index, new = Kept(torch.randint(x.shape[axis], shape)), _tensor(rng, shape, x.dtype)
    how = rng.choice(["sum", "prod", "amax", "amin"])
    return rng.choice(
        [
            (_by_name, ("gather", x, axis, index), {}),
            (_by_name, ("scatter_add", x, axis, index, new), {}),
            (_by_name, ("scatter", x, axis, index, 2), {"reduce": rng.choice(["add", "multiply"])}),
            (_by_name, ("scatter_reduce", x, axis, index, new, how), {"include_self": _flag(rng)}),
            (_by_name, ("index", x, [*[None] * axis, Kept(~index.tensor.flatten()[:5])]), {}),
        ]
    )


@operator(6)
def embedding_bag(rng):
    rows, length, mode = rng.randint(2, 9), rng.randint(2, 12), rng.choice(["sum", "mean", "max"])
    table = _tensor(rng, [rows, rng.choice([1, 3, 17])], rng.choice(FLOATS))
    offsets = [0, *sorted(_each(rng, rng.randint(0, 3), 0, length))]
    options = {"mode": mode, "padding_idx": rng.choice([None, rng.randrange(rows)])}
    if mode == "sum" and _flag(rng):
        options["per_sample_weights"] = _tensor(rng, [length], table.dtype)

    def function(index, table, has_last, **options):
        """The offsets are made here, so that they suit any length."""
        starts = torch.tensor(offsets, dtype=index.dtype)
        if has_last:
            starts = torch.cat([starts, starts.new_full([1], index.shape[0])])
        return F.embedding_bag(index, table, starts, include_last_offset=has_last, **options)

    index = torch.randint(rows, [length], dtype=rng.choice([torch.int32, torch.int64]))
    return function, (Kept(index), table, _flag(rng)), options


@operator(8)
def padding(rng):
    rank, mode = rng.randint(1, 3), rng.choice(["constant", "reflect", "replicate", "replicate"])
    x = _tensor(rng, _each(rng, 2, 1, 3) + _each(rng, rank, 4, 9), rng.choice(FLOATS))
    value = rng.choice([0, -1.5, math.inf]) if mode == "constant" else None
    return F.pad, (x, _each(rng, 2 * rank, -1, 3), mode, value), {}


@operator(16)
def convolution(rng):
    rank, groups, dtype = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 3]), rng.choice(FLOATS)
    inputs, outputs = (rng.choice([1, 2, 3, 8]) for _ in range(2))
    is_transposed, stride = rng.random() < 0.35, _each(rng, rank, 1, 3)
    channels = [inputs * groups, outputs] if is_transposed else [outputs * groups, inputs]
    x = _tensor(rng, [rng.randint(1, 2), inputs * groups, *_each(rng, rank, 5, 20 // rank)], dtype)
    weight = _tensor(rng, channels + _each(rng, rank, 1, 3), dtype)
    bias = _tensor(rng, [outputs * groups], dtype) if _flag(rng) else None
    more = [rng.randrange(n) * is_transposed for n in stride]
    geometry = stride, _each(rng, rank, 0, 2), _each(rng, rank, 1, 2), is_transposed, more, groups
    return torch.convolution, (x, weight, bias, *geometry), {}


@operator(24)
def pooling(rng):
    rank, name = rng.randint(2, 3), rng.choice(["max", "avg", "adaptive_max", "adaptive_avg"])
    places, taps = _each(rng, rank, 1, 3), _each(rng, rank, 1, 3)
    sizes = [n * k for n, k in zip(places, taps, strict=True)]
    sizes = sizes if rng.random() < 0.3 else _each(rng, rank, 3, 9)
    x = _tensor(
        rng,
        [*_each(rng, rng.randint(0, 1), 1, 2), rng.choice([1, 3, 17]), *sizes],
        rng.choice(FLOATS),
    )
    windows = taps, _each(rng, rank, 1, 3), [rng.randint(0, k // 2) for k in taps]
    rest = {
        "max": (*windows, _each(rng, rank, 1, 2), _flag(rng), True),
        "avg": (*windows, _flag(rng), _flag(rng), rng.choice([None, None, 3])),
        "adaptive_max": (places, True),
        "adaptive_avg": (places,),
    }[name]
    return (lambda name, *args: getattr(F, name)(*args)), (f"{name}_pool{rank}d", x, *rest), {}


@operator(4)
def interpolation(rng):
    rank = rng.randint(1, 3)
    x = _tensor(rng, _each(rng, 2, 1, 3) + _each(rng, rank, 2, 7), rng.choice(FLOATS))
    mode = rng.choice(
        ["nearest", "nearest-exact", *[["linear", "bilinear", "trilinear"][rank - 1]] * 3]
    )
    options = {"mode": mode, "align_corners": _flag(rng) if "linear" in mode else None}
    if _flag(rng):
        return F.interpolate, (x, _each(rng, rank, 1, 9)), options
    return (
        F.interpolate,
        (x, None, [rng.choice([0.6, 1.1, 1.5, 2.0]) for _ in range(rank)]),
        options,
    )


@operator(8)
def product(rng):
    m, n, k = (rng.choice([0, *[1, 2, 5, 17, 40, 67] * 3]) for _ in range(3))
    batch, dtype = _each(rng, rng.randint(0, 1), 1, 3), rng.choice(DTYPES[:-1])
    a, b = (_tensor(rng, batch + shape, dtype) for shape in ([m, k], [k, n]))
    if _flag(rng):
        return torch.matmul, (a, b), {}
    bias = _tensor(rng, _broadcasting(rng, [m, n]), dtype)
    options = {"alpha": rng.choice([1, 1, 2, -1]), "beta": rng.choice([1, 1, 0, 3])}
    return torch.baddbmm if batch else torch.addmm, (bias, a, b), options


@operator(10)
def norm(rng):
    dtype, channels = rng.choice(FLOATS), rng.choice([2, 6, 18])
    x = _tensor(rng, [rng.randint(2, 3), channels, *_each(rng, rng.randint(0, 2), 2, 9)], dtype)
    name = rng.choice(["layer_norm", "group_norm", "batch_norm", "batch_norm"])
    shape = x.shape[1:] if name == "layer_norm" else [channels]
    affine = [_tensor(rng, shape, dtype) if _flag(rng) else None for _ in range(2)]
    if name != "batch_norm":
        return _by_name, (name, x, shape if name == "layer_norm" else 2, *affine), {}
    running = [Kept(torch.rand(channels).to(dtype) + 0.5) if _flag(rng) else None] * 2
    return F.batch_norm, (x, *running, *affine, running[0] is None or _flag(rng)), {}


@operator(10)
def attention(rng):
    dtype, batch, heads, sharing = rng.choice(FLOATS), *_each(rng, 3, 1, 2)
    queries, keys, depth = (rng.choice([1, 3, 8, 19, 40]) for _ in range(3))
    q = _tensor(rng, [batch, heads * sharing, queries, depth], dtype)
    k, v = (_tensor(rng, [batch, heads, keys, depth], dtype) for _ in range(2))
    options = {"enable_gqa": sharing > 1, "scale": rng.choice([None, None, 0.1])}
    if _flag(rng):
        options["is_causal"] = _flag(rng)
    else:
        shape = [rng.choice([n, 1]) for n in q.shape[:-1]] + [keys]
        options["attn_mask"] = _tensor(rng, shape, rng.choice([dtype, torch.bool]))
    return F.scaled_dot_product_attention, (q, k, v), options


@operator(2)
def encoder_layer(rng):
    options = {"activation": rng.choice(["relu", "gelu"]), "norm_first": _flag(rng)}
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options).eval()
    x, weights = _tensor(rng, [2, 5, 8], torch.float32), dict(layer.named_parameters())
    padding = _tensor(rng, [2, 5], torch.bool) if _flag(rng) else None

    @torch.no_grad()
    def function(x, padding, weights):
        return torch.func.functional_call(layer, weights, (x, None, padding))

    return function, (x, padding, {name: Kept(w) for name, w in weights.items()}), {}
