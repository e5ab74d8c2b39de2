"""Products of narrow types: every built-in intrinsic against integer NumPy, at the extremes."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import loopwright as lw
from loopwright import graph as G
from loopwright import te
from loopwright.graph.ir.node import bind
from loopwright.graph.ops.block_products import BLOCK_PRODUCT, paired
from loopwright.schedule.intrinsics import catalog
from loopwright.schedule.primitives.dot_products import is_plain_dot
from tests.support import HOST, call, command, compiler

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
RANGES = {"uint8": (0, 255), "int8": (-128, 127), "int16": (-32768, 32767)}
INTEGER_DOTS = [x for x in te.intrinsics() if is_plain_dot(x) and x.output.dtype == "int32"]


def extremes(shape, dtype, seed, bounds=None):
    """Mostly the two ends, in long runs of one end too, since only those would saturate."""
    rng, (low, high) = np.random.default_rng(seed), bounds or RANGES[dtype]
    values = rng.choice(
        [low, high, high - 1, rng.integers(low, high)], shape, p=[0.4, 0.4, 0.1, 0.1]
    )
    for axis in range(len(shape)):
        np.moveaxis(values, axis, 0)[rng.integers(shape[axis])] = rng.choice([low, high])
    return values.astype(dtype)


class Product(NamedTuple):
    rows: int
    depth: int
    columns: int
    types: tuple = ("uint8", "int8")
    zeros: tuple = (None, None)
    largest: int | None = None  # of the weights, once they are centred
    is_constant: bool = True
    is_transposed: bool = False
    is_symbolic: bool = False

    def program(self):
        """Returns the arguments, the arrays for the inputs, and the result by NumPy."""
        low = 0 if self.types[1] == "uint8" else -(self.largest or 0)
        bounds = self.largest and (low, low + 2 * self.largest)
        a = extremes((self.rows, self.depth), self.types[0], 0)
        b = extremes((self.depth, self.columns), self.types[1], 1, bounds)
        stored = b.T.copy() if self.is_transposed else b
        rows = te.var("m") if self.is_symbolic else self.rows
        A, k = te.placeholder((rows, self.depth), a.dtype, "A"), te.reduce_axis((0, self.depth))
        B = te.constant(stored) if self.is_constant else te.placeholder(stored.shape, b.dtype, "B")

        def centered(x, zero):
            return x.astype("int32") if zero is None else x.astype("int32") - zero

        def element(i, j):
            weight = B[j, k] if self.is_transposed else B[k, j]
            weight = te.max(te.min(weight, bounds[1]), bounds[0]) if bounds else weight
            return te.sum(centered(A[i, k], self.zeros[0]) * centered(weight, self.zeros[1]), k)

        C = te.compute((rows, self.columns), element, name="C")
        wanted = centered(a, self.zeros[0]) @ centered(b, self.zeros[1])
        return ([A, C], [a], wanted) if self.is_constant else ([A, B, C], [a, stored], wanted)


def products(types=tuple(RANGES)[:2], **fixed):
    sizes = [st.integers(1, 15), st.sampled_from([8, 9, 15, 33, 130, 259]), st.integers(4, 50)]
    zero, kinds = st.sampled_from([None, 0, 3, 127]), st.sampled_from(types)
    flags = dict.fromkeys(Product._fields[6:], st.booleans())
    flags["largest"] = st.sampled_from([None, None, 64, 32, 16])
    own = {**flags, **{name: st.just(x) for name, x in fixed.items()}}
    return st.builds(Product, *sizes, st.tuples(kinds, kinds), st.tuples(zero, zero), **own)


def assert_exact(kernel, args, inputs, wanted):
    np.testing.assert_array_equal(call(kernel, args, *inputs, shapes=[wanted.shape]), wanted)


def by_hand(C, intrinsic):
    s = te.create_schedule(C.op)
    s.narrow(C, intrinsic)
    (i, j), (outer, *inner) = s[C].op.axis, s[C].op.reduce_axis
    vectors, lanes = s[C].split(j, intrinsic.output.shape[0])
    s[C].reorder(i, vectors, outer, lanes, *inner)
    s[C].tensorize(lanes, intrinsic)
    return s


@pytest.mark.parametrize("intrinsic", INTEGER_DOTS, ids=lambda x: x.name)
@settings(max_examples=EXAMPLES or 4, phases=[Phase.generate])
@given(data=st.data())
def test_each_intrinsic_here_is_exact_at_the_extremes(intrinsic, data):
    fixed = {"largest": intrinsic.ranges[intrinsic.inputs[1]][1]} if intrinsic.ranges else {}
    types = tuple(RANGES) if intrinsic.inputs[0].dtype == "int16" else tuple(RANGES)[:2]
    case = data.draw(
        products(types, **fixed).filter(lambda x: "int16" not in x.types or not x.largest)
    )
    args, inputs, wanted = case.program()
    assert_exact(lw.build(by_hand(args[-1], intrinsic), args), args, inputs, wanted)


@settings(max_examples=EXAMPLES or 10, phases=[Phase.generate])
@given(products())
def test_the_rules_are_exact_at_the_extremes(case):
    args, inputs, wanted = case.program()
    assert_exact(lw.compile(args), args, inputs, wanted)


def test_an_instruction_that_saturates_is_refused_for_weights_of_8_bits():
    (_, C), *_ = Product(4, 16, 16).program()
    with pytest.raises(lw.ScheduleError, match="factors fit uint8 and int8"):
        by_hand(C, te.intrinsic("vpmaddubsw_8"))


def convolution(channels, taps, stride, dtype="int8", zero=-7):
    x, w = extremes((channels, 9, 11), dtype, 0), extremes((12, channels, taps, taps), "int8", 1)
    X, W, margin = te.placeholder(x.shape, dtype, "X"), te.constant(w), taps // 2
    c, r, s = (te.reduce_axis((0, n)) for n in w.shape[1:])
    padded = np.pad(x.astype("int32") - zero, [(0, 0), *[(margin, margin)] * 2])
    windows = sliding_window_view(padded, (taps, taps), (1, 2))[:, ::stride, ::stride]
    wanted = np.einsum("chwrs,ocrs->ohw", windows, w.astype("int32"))

    def element(o, i, j):
        y, z = i * stride + r - margin, j * stride + s - margin
        is_inside = te.all(y >= 0, y < x.shape[1], z >= 0, z < x.shape[2])
        pixel = te.if_then_else(is_inside, X[c, y, z].astype("int32") - zero, 0)
        return te.sum(pixel * W[o, c, r, s].astype("int32"), [c, r, s])

    return [X, te.compute(wanted.shape, element, name="Y")], [x], wanted


def blocks(rows=5, columns=21):
    """A product of 4-bit blocks, as a graph, its input, and its result from exact sums."""
    x, steps = (
        extremes((rows, 3, 1, 32), "int8", 0),
        extremes((columns, 3, 1, 32), "uint8", 1, (0, 15)),
    )
    scales, zeros = np.float32([1, 2, 0.5]) * np.ones((columns, 1), "f4"), steps[:, :, 0, 0]
    node, ones = G.input("x", x.shape, "int8"), np.ones(x.shape[:3], "f4")
    operands = node, paired(steps), ones, scales, x.mean(-1, "f4"), zeros
    graph = G.Graph([node], bind(BLOCK_PRODUCT, *operands))
    weights = (steps - zeros[..., None, None].astype("f8")) * scales[..., None, None]
    return graph, x, np.einsum("mbpk,nbpk->mn", x, weights)


@pytest.mark.parametrize("shape", [(3, 7, 2), (5, 3, 1), (16, 1, 2)])
def test_convolutions_pad_with_the_zero_point(shape):
    assert_exact(lw.compile((case := convolution(*shape))[0]), *case)


@pytest.mark.parametrize("rows", [1, 5])
def test_blocks_of_4_bits_are_exact_at_the_extremes(rows):
    graph, x, wanted = blocks(rows)
    np.testing.assert_array_equal(graph.compile().run([x])[0], wanted)
    np.testing.assert_array_equal(graph.evaluate([x])[0], wanted)


@pytest.mark.parametrize(
    ("cpu", "seven_bits", "wanted"),
    [
        ("-mtriple=x86_64-linux-gnu -mcpu=haswell", False, r"vpmaddwd\s+%ymm"),
        ("-mtriple=x86_64-linux-gnu -mcpu=haswell", True, r"vpmaddubsw\s+%ymm"),
        ("-mtriple=x86_64-linux-gnu -mcpu=skylake-avx512", False, r"vpmaddwd\s.*%zmm"),
        ("-mtriple=x86_64-linux-gnu -mcpu=alderlake", False, r"vpdpbusd\s.*%ymm"),
        ("-mtriple=x86_64-linux-gnu -mcpu=cascadelake", False, r"vpdpbusd\s.*%zmm"),
    ],
)
def test_the_rules_pick_the_instruction_and_keep_its_tile_in_registers(cpu, seven_bits, wanted):
    args, *_ = Product(84, 256, 192, zeros=(3, None), largest=64 if seven_bits else None).program()
    assembly = lw.compile(args, f"llvm {cpu}").get_source("asm")
    loops = [x for x in re.split(r"^\.LBB.*$", assembly, flags=re.M) if re.search(wanted, x)]
    hottest = max(loops, key=lambda x: len(re.findall(wanted, x)))
    assert not re.search(r"mm\d+, -?\d*\(%r[sb]p\)", re.split(r"\n\s+j", hottest)[0])
    assert ("vpmaddubsw" in assembly) == seven_bits


def emulated(intrinsic):
    """The same intrinsic, with vpdpbusd spelled out as Intel's manual defines it."""
    lanes = intrinsic.output.shape[0]
    words, bytes_, wide = f"<{lanes} x i32>", f"<{4 * lanes} x i8>", f"<{4 * lanes} x i32>"
    lines = [
        f"define internal {words} @vpdpbusd({words} %sum0, {bytes_} %a, {bytes_} %b) {{",
        f"%x = zext {bytes_} %a to {wide}\n%y = sext {bytes_} %b to {wide}\n%p = mul {wide} %x, %y",
    ]
    for n in range(4):
        picks = ", ".join(f"i32 {4 * lane + n}" for lane in range(lanes))
        lines.append(f"%p{n} = shufflevector {wide} %p, {wide} poison, {words} <{picks}>")
        lines.append(f"%sum{n + 1} = add {words} %sum{n}, %p{n}")
    code = re.sub(r"@llvm.x86.avx512.vpdpbusd.\d+", "@vpdpbusd", intrinsic.implementation)
    text = "\n".join([code, *lines, f"ret {words} %sum4", "}"])
    return replace(intrinsic, implementation=text, features=())


@pytest.mark.parametrize("lanes", [8, 16])
def test_schedules_for_vnni_are_exact_with_the_instruction_emulated(lanes, monkeypatch):
    own = {x: emulated(te.intrinsic(x)) for x in (f"vpdpbusd_{lanes}", f"vpdpbusd_4bit_{lanes}")}
    monkeypatch.setattr(catalog, "_built_in", own.get)
    monkeypatch.setattr(catalog, "intrinsics", lambda _: list(own.values()))
    for case in (Product(7, 33, 37, ("int8", "uint8"), (3, 127)).program(), convolution(5, 3, 2)):
        kernel = lw.compile(case[0])
        assert "vpdpbusd" in kernel.script()
        assert_exact(kernel, *case)
    graph, x, wanted = blocks()
    np.testing.assert_array_equal(graph.compile().run([x])[0], wanted)


MAIN = """
#include <stdio.h>
#include <stdlib.h>
extern int f(void *, void *);
int main(int count, char **words) {
  size_t in = atol(words[1]), out = atol(words[2]);
  void *x = malloc(in), *y = malloc(out);
  if (fread(x, 1, in, fopen(words[3], "rb")) != in || f(x, y)) return 1;
  FILE *file = fopen(words[3], "wb");
  return fwrite(y, 1, out, file) != out || fclose(file);
}
"""


def on_arm(module, x, like, cpus, folder):
    """Yields the result of a module's function `f` on each of these emulated CPUs."""
    module.export_library(library := folder / "libf.so")
    (source := folder / "main.c").write_text(MAIN)
    command(compiler("aarch64"), source, library, "-o", main := folder / "main")
    root = [] if HOST == "aarch64" else ["-L", "/usr/aarch64-linux-gnu"]
    for cpu in cpus:
        x.tofile(data := folder / "data")
        command("qemu-aarch64", "-cpu", cpu, *root, main, str(x.nbytes), str(like.nbytes), data)
        yield np.fromfile(data, like.dtype).reshape(like.shape)


ARM = "llvm -mtriple=aarch64-linux-gnu -mcpu="


def test_one_export_for_several_arm_cpus_is_exact_on_each(tmp_path):
    args, (x,), wanted = Product(7, 33, 21, zeros=(3, 127)).program()
    module = lw.compile(args, ARM + "generic,neoverse-n1,neoverse-v1", name="f")
    for got in on_arm(module, x, wanted, ["cortex-a53", "neoverse-n1", "max"], tmp_path):
        np.testing.assert_array_equal(got, wanted)
    code = command(
        "aarch64-linux-gnu-objdump" if HOST != "aarch64" else "objdump", "-d", tmp_path / "libf.so"
    )
    assert re.search(r"\t(s|u|us|su)dot\t", code)


@pytest.mark.parametrize("name", ["sdot", "udot", "usdot", "bfdot", "smmla", "ummla", "usmmla"])
def test_each_arm_intrinsic_is_exact_at_the_extremes(name, tmp_path):
    intrinsic = te.intrinsic(name)
    left, right = (x.dtype for x in intrinsic.inputs)
    a, b = (extremes((7, 41), x if x in RANGES else "int8", n) for n, x in enumerate((left, right)))
    a, b = (x.astype(ml_dtypes.bfloat16) if name == "bfdot" else x for x in (a, b))
    A, B, k = te.placeholder(a.shape, left), te.constant(b), te.reduce_axis((0, 41))
    wide = intrinsic.output.dtype
    C = te.compute((7, 7), lambda i, j: te.sum(A[i, k].astype(wide) * B[j, k].astype(wide), k))
    if is_plain_dot(intrinsic):
        s = by_hand(C, intrinsic)
    else:
        s = te.create_schedule(C.op)
        (io, jo, i, j), (ko, ki) = s[C].tile(*C.op.axis, 2, 2), s[C].split(k, 8)
        s[C].reorder(io, jo, ko, i, j, ki)
        s[C].tensorize(i, intrinsic)
    wanted = a.astype(wide) @ b.astype(wide).T
    module = lw.build(s, [A, C], ARM + "neoverse-v1", name="f")
    assert name.removeprefix("us") in module.get_source("asm")
    np.testing.assert_array_equal(*on_arm(module, a, wanted, ["max"], tmp_path), wanted)


def test_blocks_of_4_bits_are_exact_on_arm(tmp_path):
    graph, x, wanted = blocks()
    module = G.Graph([*graph.inputs.values()], graph.outputs, "f").compile(ARM + "neoverse-n1")
    got = on_arm(module, x, wanted.astype("f4"), ["neoverse-n1"], tmp_path)
    np.testing.assert_array_equal(*got, wanted)


def test_bfloat16_has_an_intrinsic_for_x86_that_no_rule_picks_since_it_flushes_subnormals():
    A, B = te.placeholder((8, 32), "bfloat16"), te.placeholder((32, 32), "bfloat16")
    k, target = te.reduce_axis((0, 32)), "llvm -mtriple=x86_64-linux-gnu -mcpu=sapphirerapids"
    C = te.compute(
        (8, 32), lambda i, j: te.sum(A[i, k].astype("float32") * B[k, j].astype("float32"), k)
    )
    s = by_hand(C, te.intrinsic("vdpbf16ps_16"))
    assert "vdpbf16ps" in lw.build(s, [A, B, C], target).get_source("asm")
    assert "vdpbf16ps" not in lw.compile([A, B, C], target).get_source("asm")


@pytest.mark.parametrize("dtype", ["int8", "float16", "bfloat16"])
def test_constant_weights_stay_narrow_and_are_widened_in_registers(dtype, tmp_path):
    w = extremes((512, 1024), "int8", 0).astype(
        ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    )
    A, W, k = te.placeholder((5, 512)), te.constant(w), te.reduce_axis((0, 512))
    C = te.compute((5, 1024), lambda i, j: te.sum(A[i, k] * (W[k, j].astype("float32") * 0.5), k))
    a, kernel = extremes((5, 512), "int8", 1).astype("f4"), lw.compile([A, C])
    np.testing.assert_array_equal(call(kernel, [A, C], a), a @ (w.astype("f4") * 0.5))
    kernel.export_library(path := tmp_path / "libf.so")
    assert path.stat().st_size < 1.15 * w.nbytes
