"""The built-in intrinsics for CPUs: the dot products of x86 and Arm, written in LLVM IR.

Most add to each lane j of a vector the dot product of a few numbers `a[k]` with `b[j, k]`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from loopwright import dtypes
from loopwright.dtypes import FLOAT32, INT32
from loopwright.ir import arith
from loopwright.ir.expr import Axis, Combiner, Expr, Reduce, Var, index
from loopwright.ir.tensor import Compute, Placeholder, Tensor, reducing_axis, spatial_axis
from loopwright.schedule.intrinsics.intrinsic import Cost, Intrinsic

BLOCK = (4, 2, 4)
"""The reduce axes of a block of 4-bit weights: its words, the halves of a byte, and the bytes."""

# An instruction, as lines of LLVM IR that set {r} from {acc}, {a} and {b}. The types are vectors
# of one register: {I} of int32, {W} of int16, {B} of bytes and {F} of float32.
# The empty assembly keeps each addition in its place. LLVM would regroup them, and spill the tile.
_IN_ORDER = '{r} = call {I} asm sideeffect "", "=v,0"({I} {r}.sum) memory(inaccessiblemem: write)'
_PMADDWD = (
    "{r}.p = call {I} @llvm.x86.{pmaddwd}({W} {a}, {W} {b})\n"
    "{r}.sum = add {I} {acc}, {r}.p\n" + _IN_ORDER
)
_PMADDUBSW = "{r}.w = call {W} @llvm.x86.{pmaddubsw}({B} {a}, {B} {b})\n"
_ADD_PAIRS = _PMADDWD.replace("{a}", "{r}.w").replace("{b}", "splat (i16 1)")
_VPDPBUSD = "{r} = call {I} @llvm.x86.avx512.vpdpbusd.{bits}({I} {acc}, {B} {a}, {B} {b})"
_VDPBF16PS = "{r} = call {F} @llvm.x86.avx512bf16.dpbf16ps.512({F} {acc}, {H} {a}, {H} {b})"
_BFDOT = "{r} = call {F} @llvm.aarch64.neon.bfdot({F} {acc}, {H} {a}, {H} {b})"
_NEON = "{r} = call {I} @llvm.aarch64.neon.NAME({I} {acc}, {B} {a}, {B} {b})"

# For each number of int32 lanes, the feature with the two multiply-adds, and their names in LLVM.
_X86 = {
    4: ("ssse3", "sse2.pmadd.wd", "ssse3.pmadd.ub.sw.128"),
    8: ("avx2", "avx2.pmadd.wd", "avx2.pmadd.ub.sw"),
    16: ("avx512bw", "avx512.pmaddw.d.512", "avx512.pmaddubs.w.512"),
}
_VNNI = {8: "avxvnni", 16: "avx512vnni"}


@cache
def all_dots() -> list[Intrinsic]:
    return list(_declared())


def _declared() -> Iterator[Intrinsic]:
    for lanes, (feature, *_) in _X86.items():
        dot = partial(_dot, lanes=lanes, feature=feature)
        yield dot(f"vpmaddwd_{lanes}", "int16", "int16", _PMADDWD, Cost(1.25, 3))
        # It saturates at 16 bits, and 2 * 255 * 64 is the most that fits.
        plain = dot(f"vpmaddubsw_{lanes}", "uint8", "int8", _PMADDUBSW + _ADD_PAIRS, Cost(2.1, 3))
        yield replace(plain, ranges={plain.inputs[1]: (-64, 64)}, run=4)
        yield _long_dot(f"vpmaddubsw_x2_{lanes}", lanes, feature, 2, Cost(3.45, 5))
        yield _long_dot(f"vpmaddubsw_x4_{lanes}", lanes, feature, 4, Cost(6.1, 4))
        yield _block(f"vpmaddubsw_4bit_{lanes}", lanes, feature, _in_16_bits(8), Cost(11, 3))
    for lanes, feature in _VNNI.items():
        yield _dot(f"vpdpbusd_{lanes}", "uint8", "int8", _VPDPBUSD, Cost(1, 1), lanes, feature)
        yield _block(f"vpdpbusd_4bit_{lanes}", lanes, feature, _chained(_VPDPBUSD, 8), Cost(10, 3))
    yield _dot("vdpbf16ps_16", "bfloat16", "bfloat16", _VDPBF16PS, Cost(1, 1), 16, "avx512bf16")

    neon = partial(_dot, cost=Cost(1, 1), lanes=4)
    yield neon("sdot", "int8", "int8", _neon("sdot"), feature="dotprod")
    yield neon("udot", "uint8", "uint8", _neon("udot"), feature="dotprod")
    yield neon("usdot", "uint8", "int8", _neon("usdot"), feature="i8mm")
    yield neon("bfdot", "bfloat16", "bfloat16", _BFDOT, feature="bf16")
    yield _block("sdot_4bit", 4, "dotprod", _chained(_neon("sdot"), 8), Cost(10, 3))
    for name, a, b in (("s", "int8", "int8"), ("u", "uint8", "uint8"), ("us", "uint8", "int8")):
        i, j, k = axes({"i": 2, "j": 2}, {"k": 8})
        A, B = tile("a", a, i, k), tile("b", b, j, k)
        output = sum_of(A[i, k].astype(INT32) * B[j, k].astype(INT32), [i, j, k])
        yield Intrinsic(f"{name}mmla", (A, B), output, f"llvm.aarch64.neon.{name}mmla", ("i8mm",))


def axes(spatial: Mapping[str, int], reduced: Mapping[str, int]) -> list[Axis]:
    own = [spatial_axis(name, index(n)) for name, n in spatial.items()]
    return [*own, *(reducing_axis(name, index(n)) for name, n in reduced.items())]


def tile(name: str, dtype: object, *along: Axis) -> Tensor:
    return Placeholder(name, dtypes.parse(dtype), tuple(x.extent for x in along)).output(0)


def sum_of(term: Expr, over: Sequence[Axis], name: str = "c") -> Tensor:
    x, y = Var(term.type, "x"), Var(term.type, "y")
    add = Combiner("sum", (x,), (y,), (x + y,), (arith.const(0, term.type),))
    total = Reduce.over(add, [axis for axis in over if axis.reduces], [term])
    return Compute(name, tuple(axis for axis in over if not axis.reduces), (total,)).output(0)


def _neon(name: str) -> str:
    return _NEON.replace("NAME", name)


def _spelled(code: str, lanes: int, **values: str) -> str:
    kinds = {
        "I": (1, "i32"),
        "F": (1, "float"),
        "W": (2, "i16"),
        "H": (2, "bfloat"),
        "B": (4, "i8"),
    }
    types = {name: f"<{lanes * count} x {scalar}>" for name, (count, scalar) in kinds.items()}
    _, pmaddwd, pmaddubsw = _X86[lanes]
    return code.format(**types, **values, pmaddwd=pmaddwd, pmaddubsw=pmaddubsw, bits=32 * lanes)


def _repeated(word: str, lanes: int, vector: str) -> str:
    """Returns code that sets `word`.all to a `vector` that has the int32 `word` in each lane."""
    return _spelled(
        "{x}.one = insertelement {I} poison, i32 {x}, i32 0\n"
        "{x}.each = shufflevector {I} {x}.one, {I} poison, {I} zeroinitializer\n"
        f"{{x}}.all = bitcast {{I}} {{x}}.each to {{{vector}}}",
        lanes,
        x=word,
    )


def _dot(
    name: str,
    left: str,
    right: str,
    code: str,
    cost: Cost,
    lanes: int,
    feature: str,
) -> Intrinsic:
    """Returns `c[j] += sum(a[k] * b[j, k])`, over as many k as fill 32 bits."""
    vector = {"int16": "W", "bfloat16": "H"}.get(left, "B")
    wide, total = (FLOAT32, "F") if vector == "H" else (INT32, "I")
    j, k = axes({"j": lanes}, {"k": 4 if vector == "B" else 2})
    a, b = tile("a", left, k), tile("b", right, j, k)
    few = {"B": "<4 x i8>", "W": "<2 x i16>", "H": "<2 x bfloat>"}[vector]
    lines = [
        _spelled(f"define {{{total}}} @dot({{{total}}} %c, {few} %a, {{{vector}}} %b)", lanes)
        + " {",
        f"%word = bitcast {few} %a to i32",
        _repeated("%word", lanes, vector),
        _spelled(f"{code}\nret {{{total}}} %r", lanes, r="%r", acc="%c", a="%word.all", b="%b"),
        "}",
    ]
    output = sum_of(a[k].astype(wide) * b[j, k].astype(wide), [j, k])
    return Intrinsic(name, (a, b), output, "\n".join(lines), (feature,), cost=cost)


def _chained(code: str, count: int) -> list[str]:
    """Returns steps that each add to the int32 totals of the one before."""
    totals = ["{acc}", *(f"%sum{n}" for n in range(count - 1))]
    return [code.replace("{acc}", total) for total in totals]


def _in_16_bits(count: int) -> list[str]:
    """Returns steps of vpmaddubsw, of which only the last widens its totals."""
    own = _PMADDUBSW.replace("{r}.w", "{r}.own")
    totals = ["zeroinitializer", *(f"%sum{n}.w" for n in range(count - 1))]
    *steps, last = (f"{own}{{r}}.w = add {{W}} {total}, {{r}}.own\n" for total in totals)
    return [*steps, last + _ADD_PAIRS]


def _over_words(steps: Sequence[str], lanes: int, acc: str, is_swapped: bool) -> str:
    """Returns code that runs step n on word n at %a and vector n at %b, and sets %sum{n}.

    Each word has its own load, or LLVM would load them together and take them apart.
    """
    lines = []
    for n, step in enumerate(steps):
        a, b = (f"%a{n}.all", f"%b{n}")[:: -1 if is_swapped else 1]
        lines += [
            f"%a{n}.at = getelementptr i32, ptr %a, i64 {n}",
            f"%a{n} = load i32, ptr %a{n}.at, align 1",
            _repeated(f"%a{n}", lanes, "B"),
            f"%b{n}.at = getelementptr i8, ptr %b, i64 {4 * lanes * n}",
            _spelled(f"%b{n} = load {{B}}, ptr %b{n}.at, align 1", lanes),
            _spelled(step, lanes, r=f"%sum{n}", acc=acc, a=a, b=b),
        ]
    return "\n".join(lines)


def _long_dot(name: str, lanes: int, feature: str, count: int, cost: Cost) -> Intrinsic:
    """Returns `count` steps of vpmaddubsw, for weights so small that 16 bits hold their sums."""
    j, s, k = axes({"j": lanes}, {"s": count, "k": 4})
    a, b = tile("a", "uint8", s, k), tile("b", "int8", s, j, k)
    output = sum_of(a[s, k].astype(INT32) * b[s, j, k].astype(INT32), [j, s, k])
    lines = [
        "define void @dot(ptr %c, ptr %a, ptr %b) {",
        _spelled("%total = load {I}, ptr %c, align 4", lanes),
        _over_words(_in_16_bits(count), lanes, "%total", is_swapped=False),
        _spelled(f"store {{I}} %sum{count - 1}, ptr %c, align 4", lanes),
        "ret void\n}",
    ]
    ranges = {b: (-64 // count, 64 // count)}
    return Intrinsic(name, (a, b), output, "\n".join(lines), (feature,), ranges, cost, 4 * count)


def _block(name: str, lanes: int, feature: str, steps: Sequence[str], cost: Cost) -> Intrinsic:
    """Returns the product of 32 bytes with 4-bit weights, summed in integers and then scaled."""
    j, *block = axes({"j": lanes}, dict(zip("ghr", BLOCK, strict=True)))
    g, h, r = block
    a, b = tile("a", "int8", *block), tile("b", "uint8", g, h, j, r)
    offset, scale = tile("offset", FLOAT32, j), tile("scale", FLOAT32, j)
    exact = (a[g, h, r].astype(INT32) * b[g, h, j, r].astype(INT32)).astype(FLOAT32)
    output = sum_of((exact - offset[j]) * scale[j], [j, *block])
    ending = [
        *(f"%{x}.all = load {{F}}, ptr %{x}, align 4" for x in ("c", "offset", "scale")),
        "%whole = sitofp {I} %sum7 to {F}",
        "%steps = call {F} @llvm.fmuladd({F} %offset.all, {F} splat (float -32.0), {F} %whole)",
        "%r = call {F} @llvm.fmuladd({F} %steps, {F} %scale.all, {F} %c.all)",
        "store {F} %r, ptr %c, align 4",
    ]
    lines = [
        "define void @block(ptr %c, ptr %a, ptr %b, ptr %offset, ptr %scale) {",
        _over_words(steps, lanes, "zeroinitializer", is_swapped=True),  # the weights are unsigned
        _spelled("\n".join(ending), lanes),
        "ret void\n}",
    ]
    inputs = a, b, offset, scale
    return Intrinsic(name, inputs, output, "\n".join(lines), (feature,), {b: (0, 15)}, cost)
