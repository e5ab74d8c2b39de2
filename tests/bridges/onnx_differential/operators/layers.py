"""Products, softmax, norms, losses, attention and recurrent layers."""

import math

import numpy as np

from tests.bridges.onnx_differential import values
from tests.bridges.onnx_differential.drawing import LAST_RUN, recipe
from tests.bridges.onnx_differential.operators.control import body
from tests.bridges.onnx_differential.tolerances import SUM, Tolerance
from tests.bridges.onnx_differential.values import ordinary, summable

# These divide by a deviation, or feed results back, and either magnifies a rounding error.
MAGNIFIED = Tolerance(256, floor=1, is_sum=True)


def depth(d):
    return d.pick(d.extent(), d.extent(), d.extent(), d.int(20, 70))


@recipe("MatMul", SUM)
def matmul(d):
    batch, k = d.shape(0, 2), depth(d)
    a = (*d.broadcastable(batch), d.extent(), k) if d.chance(0.8) else (k,)
    b = (*d.broadcastable(batch), k, depth(d)) if d.chance(0.8) else (k,)
    d.node(d.tensor(a, summable), d.tensor(b, summable))


@recipe("Gemm", SUM)
def gemm(d):
    m, k, n, flips = d.extent(), depth(d), depth(d), (d.flag(), d.flag())
    a, b = (
        d.tensor(x[:: -1 if flip else 1], summable)
        for x, flip in zip([(m, k), (k, n)], flips, strict=True)
    )
    c = d.tensor(d.broadcastable((m, n)), summable)
    alpha, beta = (d.maybe(d.pick(1.0, 0.5, -2.0, 0.3, *more)) for more in ([], [0.0]))
    c = c if d.opset < 11 else d.maybe(c)
    d.node(a, b, c, transA=flips[0], transB=flips[1], alpha=alpha, beta=beta)


@recipe("GroupedMatMul", SUM)
def grouped_matmul(d):
    m, k, n, groups, flip = d.extent(), depth(d), d.extent(), d.int(1, 4), d.flag()
    d.node(
        d.tensor((m, k), summable),
        d.tensor((groups, n, k) if flip else (groups, k, n), summable),
        d.tensor((m, d.int(0, 3)), values.between(0, groups - 1), d.type_of(2)),
        d.maybe(d.tensor((groups, n), summable)),
        transB=flip,
    )


@recipe("Einsum", SUM)
def einsum(d):
    """Finite, since a sum may come before a product or after it."""
    extents = {label: d.int(1, 4) for label in "abcD"}
    batch, dots = (d.ints(d.int(1, 2), 1, 3), "...") if d.chance(0.3) else ([], "")
    terms = ["".join(d.rng.choice([*extents], d.int(1, 3))) for _ in range(d.int(1, 3))]
    kept = "".join(x for x in d.rng.permutation(sorted({*"".join(terms)})) if d.chance())
    equation = ",".join(dots + x for x in terms) + d.pick(
        "", f"->{dots}{kept}", f" -> {kept}{dots}"
    )
    d.node(*(d.tensor([*batch, *map(extents.get, x)], ordinary) for x in terms), equation=equation)


@recipe("Det", SUM)
def det(d):
    d.node(d.tensor((*d.shape(0, 2), *[d.int(1, 4)] * 2), ordinary))


@recipe("Softmax LogSoftmax", SUM)
@recipe("Hardmax")
def rows(d):
    edges = [0.0, -0.0, -math.inf, 90, -90, 1e4, -1e4] + [math.nan, math.inf] * d.chance(0.3)
    x = d.tensor(
        d.shape(2), values.ordered if d.operator == "Hardmax" else values.with_floats(edges)
    )
    d.tolerance = d.tolerance._replace(is_sum=False)
    d.node(x, axis=d.maybe(d.axis(len(x.shape))))


def epsilon(d):
    return d.maybe(d.pick(1e-2, 0.5))


@recipe("LayerNormalization RMSNormalization", MAGNIFIED)
def layer_norm(d):
    axis = d.axis(len(shape := d.shape(1, least=1)))
    is_layer = d.operator == "LayerNormalization"
    scale, bias = (
        d.tensor(d.pick(shape[axis:], d.broadcastable(shape)), summable) for _ in range(2)
    )
    outputs = d.int(1, 3) if is_layer else 1
    d.node(
        d.tensor(shape, summable),
        scale,
        B=d.maybe(bias),
        axis=axis,
        epsilon=epsilon(d),
        outputs=outputs,
    )


@recipe("InstanceNormalization GroupNormalization", MAGNIFIED)
def group_norm(d):
    groups, width = d.ints(2, 1, 3)
    x = d.tensor((d.int(1, 3), groups * width, *d.shape(1, 2, least=2)), summable)
    weights = d.tensor([groups * width], ordinary)
    d.node(x, weights, weights, num_groups=groups, epsilon=epsilon(d))


@recipe("BatchNormalization", MAGNIFIED)
def batch_norm(d):
    is_training = d.has("training_mode") and d.chance(0.3)
    x = d.tensor(d.shape(2, least=2 * is_training), summable)
    each, variance = (d.tensor(x.shape[1:2], kind) for kind in (ordinary, values.between(0.125, 3)))
    how = {"training_mode": 1, "momentum": d.maybe(0.7), "outputs": 3} if is_training else {}
    d.node(x, each, each, each, variance, epsilon=epsilon(d), **how)


@recipe("MeanVarianceNormalization", MAGNIFIED)
def mean_variance(d):
    """ONNX defines the variance as E[x²] - E[x]², so the values are kept apart."""

    def spread(rng, shape, dtype):
        return (np.indices(shape).sum(0) % 2 * 2 - 1 + rng.random(shape) / 2).astype(dtype)

    d.node(d.tensor(d.shape(4, 4, least=2), spread), axes=d.maybe(sorted(x % 4 for x in d.axes(4))))


@recipe("LpNormalization", SUM)
def lp_norm(d):
    x = d.tensor(d.shape(1), summable)
    d.node(x, axis=d.maybe(d.axis(len(x.shape))), p=d.pick(None, 1, 2))


@recipe("LRN", SUM)
def local_response_norm(d):
    numbers = {name: d.maybe(d.pick(0.5, 0.75, 2.0)) for name in ("alpha", "beta", "bias")}
    d.node(d.tensor(d.shape(4, 4, least=1), summable), size=d.pick(1, 3, 5), **numbers)


@recipe("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", SUM)
def loss(d):
    n, classes, *rest = shape = d.shape(2, least=1)
    ignored = d.pick(None, None, 0, -100)
    labels = d.tensor((n, *rest), values.one_of(*range(classes), ignored or 0), d.type_of(1))
    weights = d.maybe(d.tensor([classes], values.between(0.5, 2)))
    how = {"reduction": d.pick(None, "none", "sum", "mean"), "ignore_index": ignored}
    d.node(
        d.tensor(shape, ordinary), labels, weights, **how, outputs=d.int(1, len(d.schema.outputs))
    )


@recipe("Attention", SUM)
def attention(d):
    (batch, groups, share), (rows, columns, width, value_width) = d.ints(3, 1, 2), d.ints(4, 1, 6)
    heads, is_flat, past = groups * share, d.chance(), d.pick(0, 0, d.int(1, 3))
    kind = d.pick(ordinary, values.with_floats([math.nan, 0.0, -0.0]))

    def split(count, length, size, kind=ordinary):
        return d.tensor(
            (batch, length, count * size) if is_flat else (batch, count, length, size), kind
        )

    outer = d.pick((), (1,), (heads,), (batch, 1), (1, heads), (batch, heads))
    mask = d.tensor(
        (*outer, rows, past + columns), values.with_floats([-math.inf]), d.pick(d.dtype, bool)
    )
    lengths = d.tensor([batch], values.between(1, columns), "int64")
    d.node(
        split(heads, rows, width),
        split(groups, columns, width, kind),
        split(groups, columns, value_width),
        d.maybe(mask),
        *(
            d.tensor((batch, groups, past, n), ordinary) if past else None
            for n in (width, value_width)
        ),
        nonpad_kv_seqlen=lengths if not past and d.chance(0.3) else None,
        q_num_heads=heads if is_flat else None,
        kv_num_heads=groups if is_flat else None,
        is_causal=d.flag(),
        scale=d.maybe(0.3),
        softcap=d.pick(None, None, 1.5),
        qk_matmul_output_mode=d.maybe(d.int(0, 3)),
        left_window_size=d.pick(None, None, d.int(0, 3)),
        right_window_size=d.pick(None, None, d.int(0, 3)),
        outputs=d.pick(3, 4) if past else 1,
    )


@recipe("FlexAttention", SUM)
def flex_attention(d):
    (batch, groups, share), (rows, columns, width, value_width) = d.ints(3, 1, 2), d.ints(4, 1, 6)
    d.opset, d.dtype = LAST_RUN + 1, np.dtype(np.float32)  # ONNX Runtime lacks it
    d.node(
        d.tensor((batch, groups * share, rows, width), ordinary),
        *(d.tensor((batch, groups, columns, n), ordinary) for n in (width, value_width)),
        scale=d.maybe(0.3),
        score_mod=d.maybe(body("(T s) => (T r) { r = Tanh (s) }", d)),
        prob_mod=d.maybe(body("(T p) => (T r) { r = Mul (p, p) }", d)),
    )


@recipe("RotaryEmbedding", SUM)
def rotary_embedding(d):
    (batch, heads, length, pairs), is_flat = d.ints(4, 1, 4), d.chance()
    turned = d.maybe(d.int(1, pairs))
    shape = (batch, length, heads * 2 * pairs) if is_flat else (batch, heads, length, 2 * pairs)
    positions = d.maybe(d.tensor((batch, length), values.between(0, 6), "int64"))
    table = d.tensor((*((7,) if positions else (batch, length)), turned or pairs), ordinary)
    how = {"interleaved": d.flag(), "rotary_embedding_dim": turned and 2 * turned}
    d.node(d.tensor(shape, summable), table, table, positions, num_heads=heads, **how)


@recipe("LinearAttention", MAGNIFIED)
def linear_attention(d):
    batch, length, groups, share, width, value_width = d.ints(6, 1, 3)
    rule = d.pick("linear", "gated", "delta", "gated_delta")

    def packed(size, low=-0.5, high=0.5):
        return d.tensor((batch, length, groups * size), values.between(low, high))

    d.node(
        *map(packed, (share * width, width, value_width)),
        d.maybe(d.tensor((batch, groups, width, value_width), ordinary)),
        packed(d.pick(1, width), -1, 0) if "gated" in rule else None,
        packed(1, 0, 1) if "delta" in rule else None,
        q_num_heads=groups * share,
        kv_num_heads=groups,
        update_rule=rule,
        scale=d.maybe(0.3),
        outputs=2,
    )


@recipe("RNN GRU LSTM", MAGNIFIED)
def recurrent(d):
    gates, count = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[d.operator]
    direction = d.pick(None, "forward", "reverse", "bidirectional")
    (steps, batch, width, hidden), ways = d.ints(4, 1, 3), 1 + (direction == "bidirectional")

    def weights(*shape):
        return d.tensor((ways, *shape), values.between(-1, 1))

    names = "Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "HardSigmoid", "LeakyRelu", "Elu"
    functions = [d.pick(*names, "Affine", "ScaledTanh") for _ in range(ways * count)]
    own = {
        "activations": functions,
        "activation_alpha": [d.pick(0.25, 0.5) for _ in functions],
        "activation_beta": [d.pick(0.25, 0.5) for _ in functions],
    }
    d.node(
        d.tensor((steps, batch, width), ordinary),
        weights(gates * hidden, width),
        weights(gates * hidden, hidden),
        d.maybe(weights(2 * gates * hidden)),
        d.maybe(d.tensor([batch], values.between(0, steps), "int32")),
        d.maybe(weights(batch, hidden)),
        initial_c=d.maybe(weights(batch, hidden)),
        P=d.maybe(weights(3 * hidden)),
        direction=direction,
        hidden_size=hidden,
        clip=d.pick(None, None, 0.7),
        linear_before_reset=d.flag(),
        input_forget=d.flag(),
        outputs=d.int(1, len(d.schema.outputs)),
        **own if d.chance(0.3) else {},
    )
