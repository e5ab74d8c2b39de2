"""The operators that ONNX Runtime's optimiser and quantiser write, against ONNX Runtime."""

from itertools import count
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import loopwright as lw
from loopwright.bridges.onnx.converters import CONVERTERS
from loopwright.graph import Graph
from tests.bridges.onnx_support import session

# A fed operand names its axes. Each name is a symbolic size, which has this value in the run.
SIZES = {"batch": 2, "rows": 3, "keys": 4, "past": 5, "total": 8}
IN_DEFAULT_DOMAIN = {"LayerNormalization", "SimplifiedLayerNormalization", "ThresholdedRelu"}
SEEDS = count()


class Fed(NamedTuple):
    array: np.ndarray
    axes: tuple


def real(*shape):
    return np.random.default_rng(next(SEEDS)).standard_normal(shape).astype(np.float32)


def whole(*shape, dtype="uint8", low=None, high=None):
    low, high = low or 0, high or 128  # x86 without VNNI saturates sums of larger products
    return np.random.default_rng(next(SEEDS)).integers(low, high, shape).astype(dtype)


def fed(*axes, make=real, **options):
    return Fed(make(*(SIZES.get(n, n) for n in axes), **options), axes)


def fed_bytes(*axes, dtype="uint8"):
    low = np.iinfo(dtype).min
    return fed(*axes, make=whole, dtype=dtype, low=low, high=low + 256)


def fed_ints(values, *axes, dtype="int32"):
    return Fed(np.array(values, dtype), axes)


def ids(high, dtype="int32"):
    return fed("batch", "rows", make=whole, dtype=dtype, high=high)


class Case:
    """One node. Operands are `Fed`, arrays for initializers, or None to leave one out."""

    def __init__(self, operator, *operands, outputs=1, **attributes):
        self.operator, self.operands, self.attributes = operator, operands, attributes
        wanted = range(outputs) if isinstance(outputs, int) else outputs
        self.outputs = [f"y{n}" * (n in wanted) for n in range(max(wanted) + 1)]
        self.feed = {f"x{n}": x.array for n, x in enumerate(operands) if isinstance(x, Fed)}

    def model(self, opset=17):
        given = {f"x{n}": x for n, x in enumerate(self.operands)}
        node = helper.make_node(
            self.operator,
            [name * (x is not None) for name, x in given.items()],
            self.outputs,
            domain="" if self.operator in IN_DEFAULT_DOMAIN else "com.microsoft",
            **self.attributes,
        )
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), given[name].axes
            )
            for name, array in self.feed.items()
        ]
        weights = [
            numpy_helper.from_array(np.asarray(x), name)
            for name, x in given.items()
            if x is not None and name not in self.feed
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs if name]
        graph = helper.make_graph([node], "one", inputs, outputs, weights)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def with_operands(self, change):
        wanted = [n for n, name in enumerate(self.outputs) if name]
        return Case(self.operator, *map(change, self.operands), outputs=wanted, **self.attributes)

    def expected(self):
        return session(self.model()).run(None, self.feed)


def assert_same(results, expected):
    for got, want in zip(results, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind == "f":
            tolerance = 1e-2 if want.dtype == np.float16 else 1e-4
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
        else:  # a quantized number that is nearly halfway may round either way
            difference = np.abs(got.astype(int) - want)
            assert difference.max() <= (want.itemsize < 4) and difference.mean() < 0.1


def one_graph(model):
    """The traced graph alone, which fails where an imported one would take another way."""
    graph = lw.from_onnx(model)
    return Graph(list(graph.inputs.values()), graph.outputs)


X, HALF = fed("batch", "rows", 8), Fed(real(2, 3, 8).astype("float16"), ("batch", "rows", 8))
MASK = fed_ints([[1, 1, 1], [1, 1, 0]], "batch", "rows")
LENGTHS = fed_ints([3, 2], "batch")
TABLES = real(9, 8), real(6, 8), real(2, 8)

NORMS = {
    "rms": Case("SimplifiedLayerNormalization", X, real(8), epsilon=0.1),
    "rms-axis": Case(
        "SimplifiedLayerNormalization", fed("batch", 3, 8), real(3, 8), axis=1, outputs=2
    ),
    "skip": Case("SkipLayerNormalization", X, fed("batch", "rows", 8), real(8)),
    "skip-all": Case(
        "SkipLayerNormalization",
        X,
        fed("rows", 8),
        real(8),
        real(8),
        real(8),
        outputs=4,
        epsilon=0.1,
    ),
    "skip-half": Case(
        "SkipLayerNormalization", HALF, HALF, real(8).astype("float16"), outputs=(0, 3)
    ),
    "skip-rms": Case(
        "SkipSimplifiedLayerNormalization", X, fed(1, "rows", 8), real(8), real(8), outputs=4
    ),
    "embed": Case(
        "EmbedLayerNormalization", ids(9), ids(2), *TABLES, real(8), real(8), MASK, outputs=3
    ),
    "embed-positions": Case(
        "EmbedLayerNormalization",
        ids(9),
        None,
        *TABLES[:2],
        None,
        real(8),
        real(8),
        None,
        ids(6),
        outputs=2,
    ),
}

IMAGE, MATRIX = fed("batch", 4, "past", "total"), fed("rows", 4)
FUSIONS = {
    "gelu": Case("Gelu", X),
    "bias-gelu": Case("BiasGelu", X, real(8)),
    "fast-gelu": Case("FastGelu", X),
    "fast-gelu-bias": Case("FastGelu", X, real(8)),
    "quick-gelu": Case("QuickGelu", X),
    "silu": Case("QuickGelu", X, alpha=1.0),
    "matmul": Case("FusedMatMul", X, fed("batch", "keys", 8), transB=1, alpha=0.5),
    "matmul-vector": Case("FusedMatMul", fed(8), real(8, 3), transA=1),
    "matmul-batch": Case(
        "FusedMatMul",
        fed(4, "batch", 5, "rows"),
        fed(4, "batch", 5, 6),
        transA=1,
        transBatchA=1,
        transBatchB=1,
    ),
    **{
        f"gemm-{name}": Case(
            "FusedGemm",
            MATRIX,
            real(5, 4),
            real(5),
            transB=1,
            beta=0.5,
            activation=name,
            **{f"activation_{key}": x for key, x in numbers.items()},
        )
        for name, numbers in {
            **{name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
            **{name: {"alpha": 0.3} for name in ("Elu", "LeakyRelu", "ThresholdedRelu")},
            **{name: {"alpha": 0.3, "beta": 0.4} for name in ("HardSigmoid", "ScaledTanh")},
            "Selu": {"alpha": 0.3, "gamma": 0.4},
        }.items()
    },
    "conv-clip": Case(
        "FusedConv",
        IMAGE,
        real(6, 2, 3, 3),
        real(6),
        group=2,
        pads=[1] * 4,
        strides=[2, 1],
        activation="Clip",
        activation_params=[0.0, 6.0],
    ),
    "conv-residual": Case("FusedConv", IMAGE, real(4, 4, 1, 1), None, IMAGE, activation="Relu"),
    "conv-hard-sigmoid": Case(
        "FusedConv", IMAGE, real(4, 4, 1, 1), activation="HardSigmoid", activation_params=[0.1, 0.4]
    ),
}

PROJECTION, KEYS = (real(8, 24), real(24)), (fed("batch", "keys", 8), fed("batch", "keys", 12))
PAST = fed("batch", 2, "past", 4), fed("batch", 2, "past", 4)
STACKED = fed(2, "batch", 2, "past", 4)
LEFT_PADDED = fed_ints([[1] * 8, [0] * 6 + [1] * 2], "batch", "total")
ANGLES = np.cos(angles := real(16, 8)), np.sin(angles)
NARROW = tuple(x[:, :2] for x in ANGLES)


def heads(operator, *operands, **options):
    return Case(operator, *operands, num_heads=2, **options)


ATTENTION = {
    "plain": heads("Attention", X, *PROJECTION),
    "lengths": heads("Attention", X, *PROJECTION, LENGTHS, scale=0.3),
    "no-key-kept": heads(
        "Attention", X, *PROJECTION, fed_ints([3, 0], "batch"), mask_filter_value=-2.0
    ),
    "bounds": heads("Attention", fed(2, "rows", 8), *PROJECTION, fed_ints([3, 2, 1, 0], 4)),
    "mask": heads("Attention", X, *PROJECTION, MASK, None, fed(1, 2, "rows", "rows")),
    "mask-3d": heads(
        "Attention",
        X,
        *PROJECTION,
        fed("batch", "rows", "rows", make=whole, dtype="int32", high=2),
        mask_filter_value=-3.0,
    ),
    "widths": heads("Attention", X, real(8, 20), real(20), qkv_hidden_sizes=[4, 4, 12]),
    "past": heads(
        "Attention",
        X,
        *PROJECTION,
        LEFT_PADDED,
        STACKED,
        unidirectional=1,
        mask_filter_value=-3.0,
        outputs=2,
    ),
    "cross": heads(
        "MultiHeadAttention",
        X,
        *KEYS,
        real(28),
        fed_ints([4, 1], "batch"),
        fed("batch", 1, "rows", "keys"),
    ),
    "cross-cached": heads("MultiHeadAttention", X, *PAST, real(24)),
    "causal": heads("MultiHeadAttention", X, X, X, unidirectional=1, outputs=3),
    "self-past": heads(
        "MultiHeadAttention",
        X,
        X,
        X,
        real(24),
        LEFT_PADDED,
        None,
        *PAST,
        unidirectional=1,
        mask_filter_value=-3.0,
        outputs=3,
    ),
    "rotary": Case("RotaryEmbedding", X, ids(16, "int64"), *NARROW),
    "rotary-offset": Case(
        "RotaryEmbedding",
        fed("batch", 2, "rows", 4),
        fed_ints([5], 1, dtype="int64"),
        *NARROW,
        interleaved=1,
    ),
    "rotary-part": heads(
        "RotaryEmbedding",
        fed("batch", "rows", 16),
        ids(16, "int64"),
        *NARROW,
        rotary_embedding_dim=4,
    ),
}


def grouped(ends, rows, past, *more, is_packed=False, is_fixed=False, depth=16, **options):
    """Sequences that have `ends` tokens after this step, with 4 query heads and 2 key heads."""

    def of(*axes):
        sizes = {"batch": len(ends), "rows": rows, "past": past}
        return Fed(real(*(sizes.get(n, n) for n in axes)), axes)

    widths = [8 * depth] if is_packed else [4 * depth, 2 * depth, 2 * depth]
    new = [*(of("batch", "rows", n) for n in widths), None, None][:3]
    cache = [
        None if past is None else of("batch", 2, past if is_fixed else "past", depth) for _ in "kv"
    ]
    counts = fed_ints(np.subtract(ends, 1), "batch"), fed_ints(max(ends))
    attributes = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **options}
    return Case("GroupQueryAttention", *new, *cache, *counts, *more, **attributes)


GROUPED = {
    "no-past": grouped([3, 3], 3, None),
    "prompt": grouped([3, 3], 3, 0, *ANGLES, do_rotary=1),
    "step": grouped([6, 6], 1, 5, *ANGLES, do_rotary=1, is_packed=True),
    "chunk": grouped([8], 3, 5, *ANGLES, do_rotary=1, rotary_interleaved=1, scale=0.1),
    "rotary-part": grouped([8], 3, 5, *ANGLES, do_rotary=1, depth=32),
    "positions": grouped(
        [6, 6], 1, 5, *ANGLES, fed_ints([[2], [9]], "batch", "rows", dtype="int64"), do_rotary=1
    ),
    "first-positions": grouped([3, 3], 3, 0, *ANGLES, ids(9, "int64"), do_rotary=1),
    "window": grouped([8], 3, 5, local_window_size=2),
    "softcap-bias": grouped([8], 3, 5, None, None, None, fed(1, 4, "rows", "total"), softcap=0.7),
    "sink": grouped([8], 3, 5, None, None, None, None, real(4)),
    "smooth": grouped([8], 3, 5, smooth_softmax=1),
    "both-ways": grouped([8], 3, 5, causal=0),
    "fixed-past": grouped([8], 3, 5, *ANGLES, do_rotary=1, is_fixed=True),
}

# The rows of the results that lie beyond a sequence's end are unspecified.
RAGGED = {
    "padded-prompt": grouped([3, 2], 3, 0, *ANGLES, do_rotary=1),
    "padded-both-ways": grouped([3, 2], 3, 0, causal=0),
    "buffer-prompt": grouped([3, 2], 3, 9, *ANGLES, do_rotary=1, is_fixed=True),
    "buffer-step": grouped([6, 3], 1, 9, *ANGLES, do_rotary=1, local_window_size=4, is_fixed=True),
    "buffer-chunk": grouped([8], 3, 9, None, None, None, fed(1, 1, "rows", "total"), is_fixed=True),
}
UNFILLED = {
    "step": grouped([6, 3], 1, 5, *ANGLES, do_rotary=1),
    "buffer": grouped([6, 6], 1, 16, *ANGLES, do_rotary=1),
}


def step(scale, zero=None, dtype="uint8"):
    """A scale and a zero point."""
    return np.float32(scale), None if zero is None else np.array(zero, dtype)


BYTES, SIGNED = fed_bytes("batch", "rows", 8), fed_bytes("batch", "rows", 8, dtype="int8")
PIXELS, IN, OUT = fed_bytes("batch", 4, "past", "total"), step(0.031, 120), step(0.043, 100)
WEIGHTS, COLUMNS = whole(8, 24, dtype="int8", low=-64, high=64), np.abs(real(24)) / 100
ZEROS = whole(24, dtype="int8", low=-3, high=3)


def recurrent(directions, *scales, **options):
    w, r = (whole(directions, n, 16, dtype="int8", low=-64, high=64) for n in (8, 4))
    steps = np.abs(real(directions, *scales)) / 100, np.zeros((directions, *scales), "int8")
    given = fed("rows", "batch", 8), w, r, real(directions, 32), None, fed(directions, "batch", 4)
    return Case(
        "DynamicQuantizeLSTM", *given, None, None, *steps * 2, hidden_size=4, outputs=3, **options
    )


QUANTIZED = {
    "quantize": Case("QuantizeLinear", X, *step(0.001, 7, "int16")),
    "quantize-axis": Case("QuantizeLinear", X, COLUMNS[:8], ZEROS[:8], axis=2),
    "dequantize": Case("DequantizeLinear", fed_bytes("batch", 24), COLUMNS, whole(24)),
    "add": Case("QLinearAdd", BYTES, *IN, fed_bytes("rows", 1), *step(0.017, 9), *OUT),
    "add-signed": Case(
        "QLinearAdd",
        SIGNED,
        *step(0.031, 3, "int8"),
        SIGNED,
        *step(0.017, -9, "int8"),
        np.float32(0.043),
    ),
    "mul": Case("QLinearMul", BYTES, *IN, whole(8), *step(0.017, 9), *OUT),
    "where": Case("QLinearWhere", real(8) > 0, BYTES, *IN, whole(8), *step(0.017, 9), *OUT),
    "sigmoid": Case("QLinearSigmoid", BYTES, *IN, *step(1 / 256, 0)),
    "leaky-relu": Case("QLinearLeakyRelu", SIGNED, *step(0.031), *step(0.023), alpha=0.2),
    "softmax": Case("QLinearSoftmax", BYTES, *IN, *step(1 / 256, 0), axis=1, opset=13),
    "softmax-11": Case(
        "QLinearSoftmax", SIGNED, *step(0.031), *step(1 / 256, -128, "int8"), axis=1, opset=11
    ),
    "concat": Case("QLinearConcat", *OUT, BYTES, *IN, fed_bytes("batch", "keys", 8), *OUT, axis=1),
    "pool": Case(
        "QLinearAveragePool",
        PIXELS,
        *IN,
        *OUT,
        kernel_shape=[3, 3],
        pads=[1] * 4,
        strides=[2, 2],
        count_include_pad=1,
    ),
    "pool-last": Case(
        "QLinearAveragePool",
        PIXELS,
        *IN,
        *OUT,
        kernel_shape=[2, 2],
        strides=[2, 2],
        ceil_mode=1,
        channels_last=1,
    ),
    "global-pool": Case("QLinearGlobalAveragePool", PIXELS, *IN, *OUT),
    "global-pool-last": Case("QLinearGlobalAveragePool", PIXELS, *IN, *OUT, channels_last=1),
    "gemm": Case(
        "QGemm",
        fed_bytes("rows", 8),
        *IN,
        WEIGHTS.T,
        COLUMNS,
        ZEROS,
        whole(24, dtype="int32", high=999),
        *OUT,
        transB=1,
        alpha=0.5,
    ),
    "gemm-float": Case(
        "QGemm", fed_bytes(8, "rows"), *IN, WEIGHTS, *step(0.01, 2, "int8"), transA=1
    ),
    "to-float": Case(
        "MatMulIntegerToFloat", BYTES, WEIGHTS, IN[0], COLUMNS, IN[1], ZEROS, real(24)
    ),
    "dynamic": Case("DynamicQuantizeMatMul", X, WEIGHTS, COLUMNS, ZEROS, real(24)),
    "dynamic-plain": Case("DynamicQuantizeMatMul", X, whole(8, 5), np.float32(0.01)),
    "attention": heads(
        "QAttention", BYTES, WEIGHTS, real(24), IN[0], COLUMNS, LENGTHS, IN[1], ZEROS
    ),
    "attention-past": heads(
        "QAttention",
        BYTES,
        WEIGHTS,
        real(24),
        IN[0],
        np.float32(0.004),
        None,
        IN[1],
        None,
        STACKED,
        unidirectional=1,
        outputs=2,
    ),
    "embed": Case(
        "QEmbedLayerNormalization",
        ids(9),
        ids(2),
        whole(9, 8),
        whole(6, 8),
        whole(2, 8),
        whole(8),
        whole(8),
        MASK,
        *COLUMNS[:5],
        *whole(5),
        outputs=2,
    ),
    "lstm": recurrent(1),
    "lstm-both-ways": recurrent(2, 16, direction="bidirectional"),
}

GROUPS = {
    "norm": NORMS,
    "fused": FUSIONS,
    "attention": ATTENTION,
    "grouped": GROUPED,
    "quantized": QUANTIZED,
}
CASES = {f"{group}-{name}": x for group, own in GROUPS.items() for name, x in own.items()}


@pytest.mark.parametrize("name", CASES)
def test_one_graph_with_symbolic_sizes_agrees_with_onnx_runtime(name):
    case = CASES[name]
    assert_same(one_graph(case.model()).evaluate(case.feed), case.expected())


@pytest.mark.parametrize("name", CASES)
def test_a_node_of_constants_folds(name):
    case = CASES[name]
    folded = case.with_operands(lambda x: x.array if isinstance(x, Fed) else x)
    assert_same(lw.from_onnx(folded.model()).evaluate({}), case.expected())


@pytest.mark.parametrize("name", ["norm-embed", "grouped-fixed-past", "quantized-gemm"])
def test_compiled_code_agrees_with_onnx_runtime(name):
    case = CASES[name]
    assert_same(one_graph(case.model()).compile().run(case.feed), case.expected())


@pytest.mark.parametrize("name", {x.operator: name for name, x in CASES.items()}.values())
def test_a_file_that_onnx_runtime_saved_with_all_its_defaults_imports(name, tmp_path):
    case, options = CASES[name], onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = path = str(tmp_path / "saved.onnx")
    onnxruntime.InferenceSession(case.model().SerializeToString(), options)
    assert_same(one_graph(path).evaluate(case.feed), case.expected())


@pytest.mark.parametrize("name", ["grouped-step", "grouped-fixed-past", "attention-rotary"])
def test_halves_stay_halves(name):
    def halved(x):
        if isinstance(x, Fed):
            return x._replace(array=halved(x.array))
        return x.astype("float16") if x is not None and x.dtype == "float32" else x

    case = CASES[name].with_operands(halved)
    assert_same(one_graph(case.model()).evaluate(case.feed), case.expected())


def test_every_operator_has_a_case():
    own = {x.rpartition(".")[2] for x, converter in CONVERTERS.items() if not converter.is_standard}
    assert own - {x.operator for x in CASES.values()} <= {"MatMulNBits", "GatherBlockQuantized"}


def assert_same_within_sequences(results, case):
    for b, end in enumerate(case.feed["x5"] + 1):
        got, want = ([x[b, ..., :end, :] for x in own] for own in (results, case.expected()))
        assert_same(got, want)
    assert [x.shape for x in results] == [x.shape for x in case.expected()]


@pytest.mark.parametrize("name", RAGGED)
def test_padded_prompts_and_buffers_of_a_fixed_length_are_one_graph(name):
    case = RAGGED[name]
    assert_same_within_sequences(one_graph(case.model()).evaluate(case.feed), case)


@pytest.mark.parametrize("name", UNFILLED)
def test_a_past_of_a_symbolic_length_that_is_not_full_takes_another_way(name):
    case = UNFILLED[name]
    with pytest.raises(lw.LoopwrightError, match="do_not_fill_their_past"):
        one_graph(case.model()).evaluate(case.feed)
    assert_same_within_sequences(lw.from_onnx(case.model()).evaluate(case.feed), case)


def test_a_growing_cache_can_be_kept_as_state():
    model = GROUPED["step"].model()
    decoder = lw.from_onnx(model).compile(state={"x3": "y1", "x4": "y2"})
    reference, cache, total = session(model), [np.zeros((1, 2, 0, 16), "float32")] * 2, 0
    for rows in (3, 1, 2):
        total += rows
        feed = {
            "x0": real(1, rows, 128),
            "x5": np.int32([total - 1]),
            "x6": np.array(total, "int32"),
        }
        y, *cache = reference.run(None, {**feed, "x3": cache[0], "x4": cache[1]})
        assert_same(decoder.run(feed), [y])
    with pytest.raises(lw.LoopwrightError, match="do_not_fill_their_past"):
        decoder.run(feed)


@pytest.mark.parametrize("packs", [2, 3])
def test_packed_heads_mean_the_same_as_separate_ones(packs):
    parts = [fed("batch", "rows", 8) for _ in "qkv"]
    packed = np.stack([x.array.reshape(2, 3, 2, 4) for x in parts[-packs:]], 3)
    case = heads("MultiHeadAttention", *parts[:-packs], Fed(packed, ("batch", "rows", 2, packs, 4)))
    expected = heads("MultiHeadAttention", *parts).expected()
    assert_same(one_graph(case.model()).evaluate(case.feed), expected)


@pytest.mark.parametrize(
    "case",
    [Case("LayerNormalization", X, real(8), real(8)), Case("ThresholdedRelu", X), NORMS["rms"]],
    ids=lambda case: case.operator,
)
def test_operators_of_the_default_domain_need_no_recent_opset(case):
    model = case.model(opset=9)
    assert_same(one_graph(model).evaluate(case.feed), session(model).run(None, case.feed))


REFUSED = {
    "at most 1 are supported": Case("Gelu", X, X),
    r"input bias \(number 2\) is missing": Case("BiasGelu", X),
    r"input skip \(number 2\) is missing": Case("SkipLayerNormalization", X, None, real(8)),
    "attribute beta is unsupported. It may have: alpha": Case("QuickGelu", X, beta=1.0),
    "attribute bias is unsupported": Case("FastGelu", X, bias=1.0),
    "alpha must be of type FLOAT, got STRING": Case("QuickGelu", X, alpha="1"),
    "attribute axis is missing": Case("QLinearConcat", *OUT, BYTES, *IN),
    "unsupported operators: com.microsoft.MoE": Case("MoE", X),
    "positive num_heads": Case("MultiHeadAttention", X, X, X),
    "do_rotary must be one of 0": heads("Attention", X, *PROJECTION, do_rotary=1),
    "a mask of the shape": heads("Attention", X, *PROJECTION, whole(2, 1, 3, 3, dtype="int32")),
    "position_ids has the shape": Case(
        "RotaryEmbedding", X, whole(2, 1, dtype="int64", high=9), *NARROW
    ),
    "output qk": heads("MultiHeadAttention", X, X, X, outputs=4),
    "input k_scale": grouped([3], 3, 0, *[None] * 5, real(1)),
    "sliding_window_cache": grouped([3], 3, 0, sliding_window_cache=1),
    "activation must be one of": Case("FusedGemm", MATRIX, real(4, 4), activation="Mish"),
    "takes min and max": Case("FusedConv", IMAGE, real(4, 4, 1, 1), activation="Clip"),
    "must be one number": Case("QLinearSigmoid", BYTES, COLUMNS[:3], None, *OUT),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_unsupported_is_refused_by_name(message):
    case = REFUSED[message]
    with pytest.raises(lw.LoopwrightError, match=message):
        lw.from_onnx(case.model()).evaluate(case.feed)
