"""Each converter against eager PyTorch. The graphs run in NumPy, so no time goes to compiling."""

import functools
import math

import pytest
import torch
from torch.nn import functional as F

from loopwright.bridges.torch import report
from loopwright.bridges.torch.converters.registry import CONVERTERS
from tests.bridges.torch_differential.interpreting import in_numpy

aten = torch.ops.aten
generator = torch.Generator().manual_seed(0)


def floats(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=generator).to(dtype)


def learned(*shape):
    return floats(*shape).requires_grad_()


def ints(high, *shape, dtype=torch.int64):
    return torch.randint(high, shape, generator=generator).to(dtype)


def each(names, *more):
    """One graph for several functions of the same arguments, since tracing is what takes time."""
    functions = [getattr(torch, name) for name in names.split()]
    return lambda *arguments: [f(*arguments, *more) for f in functions]


X, Y, UNIT = floats(3, 4), floats(3, 4), floats(3, 4).tanh()
ODD = torch.tensor([0.0, -1.5, 2.5, math.nan, math.inf, -math.inf])
WHOLE, SMALL = ints(19, 3, 4) - 9, ints(3, 3, 4) + 1
MASK, CUBE, IMAGE, VOLUME = X > 0, floats(2, 3, 4), learned(2, 4, 7, 6), learned(1, 2, 4, 5, 6)
ROWS, COLUMNS = ints(3, 2, 4), torch.tensor([[2, 0], [1, 3]])
QKV = learned(2, 4, 5, 8), learned(2, 4, 6, 8), learned(2, 4, 6, 8)
SEEN = torch.cat([floats(4, 6) > -0.5, torch.zeros(1, 6, dtype=torch.bool)])
attend = F.scaled_dot_product_attention


def encoder(**options):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)
    return layer.eval().requires_grad_(False)


def bags(index, table, weights):
    bag = functools.partial(F.embedding_bag, index, table, torch.tensor([0, 2, 2, 5]))
    return bag(mode="sum", per_sample_weights=weights), bag(padding_idx=2), bag(mode="max")


def put(x, key, value):
    x = x.clone()
    x[key] = value
    return x


# Where an argument requires a gradient, the backward graph is checked too.
CASES = {
    "rounding": (each("abs ceil floor round trunc neg sign isnan isinf relu"), ODD),
    "rounding integers": (each("abs ceil floor round trunc neg sign isinf bitwise_not"), WHOLE),
    "transcendental": (
        each("acos asin asinh atan atanh cos cosh erf exp exp2 expm1 log1p sigmoid sin sinh tan"),
        UNIT,
    ),
    "integers become floats": (each("acosh log log2 log10 reciprocal rsqrt sqrt tanh"), SMALL),
    "arithmetic": (each("add sub mul div atan2 fmod remainder maximum minimum"), X, Y),
    "extremes with NaN": (each("fmax fmin maximum minimum"), ODD, ODD.flip(0)),
    "mixed dtypes": (each("add mul div pow maximum eq lt"), X.half(), SMALL),
    "a scalar tensor does not widen": (each("add mul ge"), X, torch.tensor(0.3).double()),
    "bfloat16 with a number": (each("add mul div gt", 0.3), X.abs().bfloat16()),
    "integers with a fraction": (each("add mul le pow", 2.5), SMALL),
    "bytes wrap": (each("add mul sub", 200), SMALL.to(torch.uint8)),
    "alpha": (lambda a, b: (torch.add(a, b, alpha=2), torch.sub(a, b, alpha=0.5), 1 - a), X, Y),
    "a fused multiply-add": (lambda a, b: torch.ops.prims.fma(a, b, a), X, Y),
    "division": (
        lambda a, b: [
            torch.div(a, y, rounding_mode=m) for m in ("floor", "trunc") for y in (b, -2)
        ],
        WHOLE,
        SMALL,
    ),
    "powers": (lambda x: [2**x, *(x**n for n in (2, 3, 0.5, -0.5, -1, 1.7, 0))], X.abs()),
    "bits": (lambda a, b: (a & b, a | b, a ^ b, a << b, a >> b, a << 2, a >> 1), WHOLE, SMALL),
    "shifts": (each("bitwise_left_shift bitwise_right_shift"), WHOLE, SMALL),
    "numbers as operands": (
        lambda x: [
            *each("bitwise_and bitwise_or bitwise_xor fmod remainder", 3)(x),
            *each("bitwise_left_shift bitwise_right_shift eq ne lt le gt ge", 2)(x),
            *(f.Scalar(x, 3) for f in (aten.add, aten.sub, aten.mul, aten.div)),
            aten.div.Scalar_mode(x, 3, rounding_mode="floor"),
        ],
        WHOLE,
    ),
    "comparisons": (each("eq ne lt le gt ge"), WHOLE, SMALL.float()),
    "logic": (each("logical_and logical_or logical_xor"), X.relu(), WHOLE),
    "bools": (lambda a, b: (a + b, a * b, a.logical_not(), a.sum(), a * 2.0), MASK, Y > 0),
    "choices": (
        lambda x, y: (x.clamp(-0.5), x.clamp(y, y + 1), x.masked_fill(y > 0, 9), x.where(y > 0, 1)),
        X,
        Y,
    ),
    "activations": (
        lambda x: [
            F.gelu(x, approximate="tanh"),
            *(f(x) for f in (F.gelu, F.silu, F.elu, F.selu, F.leaky_relu, F.relu6, F.hardswish)),
            *(f(x) for f in (F.mish, F.softplus, F.logsigmoid, F.glu, F.hardsigmoid)),
        ],
        learned(3, 4),
    ),
    "factories": (
        lambda x: (
            x + torch.arange(4) * torch.arange(0.5, 2.5, 0.5) + torch.full((3, 1), 2),
            x + torch.ones_like(x).tril() + torch.eye(3, 4) + torch.tensor([1, 2, 3, 4]),
            [y.copy_(x) for y in (torch.empty(3, 4), torch.empty_like(x), x.new_empty(2, 3, 4))],
            torch.empty_strided((3, 4), (1, 3)).copy_(x),
            x.new_empty_strided((3, 4), (1, 3)).copy_(x),
        ),
        X,
    ),
    "casts": (lambda x: [x.to(t) for t in (torch.int32, torch.bool, torch.bfloat16)], X * 3),
    "a cast by a primitive": (lambda x: torch.ops.prims.convert_element_type(x, torch.int8), X),
    "views": (
        lambda x: [
            y * 2
            for y in (
                x.transpose(0, 2).reshape(4, 6),
                x[1, None, ::2, -3:].squeeze(),
                x[:1].squeeze(0),
                x[:1, :1].squeeze((0, 1)),
                x[:, :1].expand(2, 5, 4),
                x.diagonal(1, 2, 1),
                x.unfold(1, 2, 1),
                aten.alias(x),
                *x.split([1, 3], -1),
                *x.unbind(),
            )
        ],
        CUBE,
    ),
    "gradients of views": (lambda x: x[1, ::2].sin() * x[0, 1:].cos(), learned(2, 3, 4)),
    "bitcast": (lambda x: x.view(torch.int32) + 1, X),
    "as_strided": (
        lambda x: (x.as_strided((2, 3), (1, 2)) * 2, x.as_strided((3, 3), (2, 1)) * 2),
        X.t(),
    ),
    "joining": (
        lambda x, n: (torch.cat([x, n, x[:0]]), torch.stack([x, x], 1), torch.cat([x, x], -1)),
        X,
        WHOLE,
    ),
    "rearranging": (lambda x: (x.repeat(2, 1, 2), x.flip(0), x.roll(1, 1), x.triu(1)), X),
    "padding": (
        lambda x: [
            F.pad(x, (1, -1, 2, 0), value=3),
            *(
                F.pad(y, (1, 2, 2, 1, 1, 0)[: 2 * y.ndim - 4], mode)
                for y in (x, x[0], x[0, 0])
                for mode in ("reflect", "replicate")
            ),
        ],
        VOLUME,
    ),
    "assignment": (
        lambda x: [put(x, key, 7) for key in (1, slice(1, 2), (..., slice(0, 4, 2)), x > 0)],
        X,
    ),
    "embedding": (
        lambda w, i: (F.embedding(i, w, 1), F.embedding(i, w, scale_grad_by_freq=True)),
        learned(3, 5),
        ROWS,
    ),
    "gathers": (
        lambda x, i: (x.gather(0, i), x.index_select(1, i[0]), x[i], x[:, -i], x[i, i]),
        learned(3, 4),
        ROWS,
    ),
    "indices apart": (lambda x, i: (x[i % 2, :, i], put(x, (i % 2, ..., i), 5)), CUBE, COLUMNS),
    "scatters": (
        lambda x, i, y: [
            x.scatter(1, i, y),
            x.scatter(1, i, 2),
            x.scatter(1, i, 2, reduce="multiply"),
            x.scatter_add(0, i % 2, y),
            x.index_add(1, i.flatten() % 2, y),
            *(
                x.scatter_reduce(1, i % 2, y, how, include_self=is_included)
                for how in ("sum", "prod", "amax", "amin")
                for is_included in (True, False)
            ),
        ],
        X,
        COLUMNS,
        Y,
    ),
    "upsampling": (
        lambda x: [
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (9, 4)),
            F.interpolate(x, (9, 8), mode="bilinear"),
            F.pixel_shuffle(x, 2),
        ],
        IMAGE,
    ),
    "whole reductions": (each("sum prod mean max min argmax argmin any all var std"), X),
    "reductions": (
        each("sum prod mean amax amin argmax argmin any all var_mean std_mean logsumexp cumsum", 1),
        CUBE,
    ),
    "extremes with positions": (lambda x: [*x.max(1), *x.min(0, True)], learned(3, 4)),
    "reductions of integers": (each("sum prod cumsum amax any", -1), WHOLE.to(torch.int8)),
    "reductions of a scalar": (each("sum amax cumsum argmax softmax", 0), floats()),
    "reductions of nothing": (each("sum prod any", 0), floats(0, 3)),
    "reduced axes": (
        lambda x: (x.sum((0, 2), True), (x > 1).any((0, 1)), x.var((0, 1), correction=0)),
        CUBE,
    ),
    "norms of vectors": (lambda x: [x.norm(p, 1) for p in (0, 1, 2, 3, math.inf, -math.inf)], X),
    "softmax": (lambda x: (x.softmax(0), x.log_softmax(-1)), learned(3, 4)),
    "losses": (
        lambda x, y, i: (
            F.cross_entropy(x, i, ignore_index=0, label_smoothing=0.1),
            F.mse_loss(x, y),
            F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        ),
        learned(4, 3),
        Y.t(),
        ROWS[0],
    ),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (7, 6), w, b), IMAGE, *learned(2, 7, 6)),
    "other norms": (
        lambda x, w, b: (F.group_norm(x, 2, w, b), F.instance_norm(x), F.rms_norm(x, (6,))),
        IMAGE,
        *learned(2, 4),
    ),
    "batch norm": (
        lambda x, w, b, m, v: [
            F.batch_norm(x, m, v, w, b),
            F.batch_norm(x, (m := m.clone()), (v := v.clone()), w, b, training=True),
            m,
            v,
        ],
        IMAGE,
        *learned(2, 4),
        *floats(2, 4).abs(),
    ),
    "products": (
        lambda a, b: (
            a @ b.t(),
            a @ b[0],
            a[0] @ b[0],
            F.linear(a, b, b[:, 0]),
            torch.addmm(a, a, b.t() @ b, beta=0.5, alpha=2),
            torch.baddbmm(a[:, :1], a[None], b.t()[None], beta=0),
            torch.einsum("bi,bj->bij", a, b) @ a[..., None],
        ),
        *learned(2, 3, 4),
    ),
    "int8 products": (
        lambda a, w, x, scales: (torch._int_mm(a, w.t()), torch._weight_int8pack_mm(x, w, scales)),
        *torch.arange(-128, 128, dtype=torch.int8).view(2, 4, 32),
        torch.arange(96.0).view(3, 32) / 8,
        torch.tensor([0.5, -2, 0, 0.25]),
    ),
    "attention": (lambda *x: (attend(*x), attend(*x, is_causal=True, scale=0.2)), *QKV),
    "attention where a query sees nothing": (attend, *QKV, SEEN),
    "grouped attention": (
        lambda q, k, v, m: attend(q, k[:, :2], v[:, :2], m, enable_gqa=True),
        *QKV,
        floats(2, 4, 5, 6),
    ),
    "encoder layer": (encoder(activation="gelu", norm_first=True), floats(2, 3, 8), X[:, :3] > 9),
    "encoder layer with padding": (
        encoder(),
        floats(2, 3, 8),
        None,
        torch.tensor([[False, False, True], [False, True, True]]),
    ),
    "encoder layer with both masks": (
        encoder(),
        floats(2, 3, 8),
        torch.ones(3, 3, dtype=torch.bool).triu(1),
        torch.tensor([[False, False, True], [False, True, True]]),
    ),
    "convolution": (
        lambda x, w, b: (
            F.conv2d(x, w, b, padding=1, groups=2),
            F.conv2d(x, w, None, (2, 3), (3, 0), (2, 1), 2),
            F.conv2d(x, w[:4, :1], None, 1, 4, 2, 4),
            F.conv1d(x[:, :2, 0], w[:, :, 0], b, 2),
        ),
        IMAGE,
        learned(6, 2, 3, 2),
        learned(6),
    ),
    "transposed convolution": (
        lambda x, w: (
            F.conv_transpose2d(x, w, None, 2, 1, 1, 2),
            F.conv_transpose2d(x, w, w[0, :, 0, 0], 1, 0, 1, 1, 2),
        ),
        IMAGE,
        learned(4, 3, 3, 2),
    ),
    "convolution of volumes": (F.conv3d, VOLUME, learned(3, 2, 2, 3, 2)),
    "max pooling": (
        lambda x, v: (
            F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.max_pool2d(x.relu(), 2, dilation=2, ceil_mode=True),
            F.max_pool1d(x[0], 2),
            F.max_pool3d(v, 2),
            F.adaptive_max_pool2d(x, (1, 3)),
            F.adaptive_max_pool3d(v, (2, 1, 3)),
        ),
        IMAGE,
        VOLUME,
    ),
    "average pooling": (
        lambda x, v: (
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool2d(x[0], 2, divisor_override=3),
            F.avg_pool3d(v, 2),
            [F.adaptive_avg_pool2d(x, size) for size in (1, (7, 2), (3, 4), 9)],
            F.adaptive_avg_pool3d(v, 2),
        ),
        IMAGE,
        VOLUME,
    ),
    "bags": (bags, torch.tensor([1, 0, 4, 2, 2, 3]), learned(5, 3), learned(6)),
    "bags in inference": (bags, torch.tensor([1, 0, 4, 2, 2, 3]), floats(5, 3), floats(6)),
    "a symbolic ratio": (lambda x, rate=0.3: x * (x.shape[0] / rate), X),
}


@pytest.fixture(autouse=True)
def interpreted():
    with in_numpy():
        yield


def outcome(function, arguments):
    results = torch.utils._pytree.tree_leaves(function(*arguments))
    sources = [x for x in arguments if x is not None and x.requires_grad]
    ends = [y for y in results if y.requires_grad]
    heads = [torch.arange(y.numel()).view(y.shape).cos() for y in ends]
    return results, torch.autograd.grad(ends, sources, heads) if ends else ()


@functools.cache
def check(name):
    """Returns the converters that the case went through."""
    function, *arguments = CASES[name]
    arguments = [x if x is None else x.detach().requires_grad_(x.requires_grad) for x in arguments]
    used = set()

    def noting(key, converter, *arguments, **keywords):
        used.add(key)
        return converter(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        for key, converter in CONVERTERS.items():
            patch.setitem(CONVERTERS, key, functools.partial(noting, key, converter))
        torch.compiler.reset()
        report(clear=True)
        options = {"backend": "loopwright", "fullgraph": True, "dynamic": "symbolic" in name}
        compiled = torch.compile(lambda *x: function(*x), **options)
        got, gradients = outcome(compiled, arguments)
    wanted, wanted_gradients = outcome(function, arguments)
    assert not report().fallbacks, report()
    torch.testing.assert_close(got, wanted, equal_nan=True)
    torch.testing.assert_close(gradients, wanted_gradients, rtol=1e-4, atol=1e-4)
    return used


@pytest.mark.parametrize("name", CASES)
def test_a_case_compiles_whole_and_agrees_with_eager(name):
    assert check(name)


def test_every_converter_has_a_case():
    assert set(CONVERTERS) - set().union(*map(check, CASES)) == set()
