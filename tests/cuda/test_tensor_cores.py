"""Products on the tensor cores, with their pipelines and their swizzled tiles."""

import re
import subprocess

import numpy as np
import pytest
from cuda.pathfinder import find_nvidia_binary_utility

import loopwright as lw
from loopwright import ir, ops, te
from loopwright.codegen.cuda import nvrtc
from loopwright.passes import GPU_PASSES, insert
from loopwright.target import Target
from tests.cuda.support import BX, BY, TX, TY, call, fetch_together, offered, run
from tests.support import integers

ARCHES = ["sm_80", "sm_90"]


def product(sizes, types=("float16",) * 2, transposed=(False, False), result=None):
    """Returns the arguments, the inputs and the answer. Each operand may be stored transposed."""
    rows, depth, columns = sizes
    shapes = [x[:: 1 - 2 * t] for x, t in zip((sizes[:2], sizes[1:]), transposed, strict=True)]
    A, B = (te.placeholder(*x) for x in zip(shapes, types, "AB", strict=True))
    k, wide = te.reduce_axis((0, depth), name="k"), "int32" if "int" in types[0] else "float32"

    def element(i, j):
        a, b = A[k, i] if transposed[0] else A[i, k], B[j, k] if transposed[1] else B[k, j]
        return te.sum(a.astype(wide) * b.astype(wide), axis=k).astype(result or wide)

    rng = np.random.default_rng(0)
    ranges = {"int8": (-128, 128), "uint8": (0, 256)}
    a, b = (rng.integers(*ranges.get(x.dtype, (-3, 4)), x.shape) for x in (A, B))
    answer = (a.T if transposed[0] else a) @ (b.T if transposed[1] else b)
    C = te.compute((rows, columns), element, name="C")
    return [A, B, C], (a, b), answer.astype(C.type.numpy)


def staged(args, intrinsic, stages=3, swizzled=True, by_lines=(True, False)):
    """Two warps, or groups, share the tiles of a pipeline."""
    *operands, C = args
    rows, columns, depth = (int(x.extent.value) for x in intrinsic.axes)
    s = te.create_schedule(C.op)
    down, across, i, j = s[C].tile(*C.op.axis, 2 * rows, columns)
    step, k = s[C].split(C.op.reduce_axis[0], depth)
    copies = [
        s[s.pack(x, C, [block, step, *[line, k][:: 1 if is_by_lines else -1]])]
        for x, block, line, is_by_lines in zip(
            operands, (down, across), (i, j), by_lines, strict=True
        )
    ]
    warp, i = s[C].split(i, rows)
    s[C].reorder(warp, step, i, j, k)
    for loop, thread in ((down, BY), (across, BX), (warp, TY)):
        s[C].bind(loop, thread)
    s[C].tensorize(i, intrinsic)
    for copy in copies:
        copy.set_scope("shared")
        copy.compute_at(s[C], step)
        threads = [(TY, 2), (TX, 128 if "wgmma" in intrinsic.name else 32)]
        fetch_together(copy, threads, 16 // copy.tensors[0].type.bytes)
        copy.pipeline(stages)
        if swizzled:
            copy.swizzle()
    return s


@pytest.mark.sanitized
@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(
    ("sizes", "dtype", "transposed"),
    [
        ((128, 192, 128), "float16", (False, False)),
        ((136, 200, 72), "bfloat16", (True, True)),
        ((67, 131, 45), "float16", (False, True)),
        ((16, 512, 40), "bfloat16", (True, False)),
    ],
)
def test_the_rules_multiply_halves_of_any_shape(sizes, dtype, transposed, arch):
    args, inputs, answer = product(sizes, (dtype, dtype), transposed, dtype)
    for kernel in offered(args, f"cuda -arch={arch}", 2, "Product"):
        np.testing.assert_array_equal(call(kernel, args, *inputs), answer)


@pytest.mark.parametrize("types", [("int8", "int8"), ("uint8", "int8"), ("uint8", "uint8")])
@pytest.mark.parametrize("transposed", [(False, True), (True, False)])
def test_the_rules_multiply_bytes_on_the_tensor_cores(types, transposed):
    args, inputs, answer = product((72, 160, 56), types, transposed)
    kernels = offered(args, count=2, plan="Product")
    assert "m16n8k32" in kernels[0].get_source("ptx")
    for kernel in kernels:
        np.testing.assert_array_equal(call(kernel, args, *inputs), answer)


@pytest.mark.parametrize("by_lines", [(True, False), (False, True)])
@pytest.mark.parametrize("shape", [(64, 16, 16), (64, 32, 32), (128, 96, 48), (64, 128, 128)])
def test_wgmma_reads_each_swizzled_layout(shape, by_lines):
    args, inputs, answer = product((2 * shape[0], 3 * shape[2], shape[1]))
    s = staged(args, te.wgmma("float16", shape), by_lines=by_lines)
    np.testing.assert_array_equal(run(s, args, *inputs), answer)


@pytest.mark.parametrize("by_lines", [(True, False), (False, True)])
def test_a_later_gpu_runs_the_ptx_of_a_kernel_with_wgmma(by_lines, monkeypatch):
    compiled = nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda *x: compiled(*x)._replace(cubin=bytes(64)))
    args, inputs, answer = product((128, 96, 128))
    s = staged(args, te.wgmma("float16", (64, 128, 32)), by_lines=by_lines)
    kernel = lw.build(s, args, "cuda -arch=sm_90", passes=GPU_PASSES)
    assert re.search(r"\.target sm_90$", kernel.get_source("ptx"), re.MULTILINE)
    np.testing.assert_array_equal(call(kernel, args, *inputs), answer)


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("view", "depth", "is_a_box"),
    [
        (lambda X, i, k: X[i, 1, k], 80, True),
        (lambda X, i, k: X[i + 3, 2, k + 8], 72, True),
        (lambda X, i, k: X[i, 2, k], 72, False),  # the padding is inside the array
        (lambda X, i, k: te.if_then_else(k >= 8, X[i, 0, k - 8], 0), 88, True),
        (lambda X, i, k: X[i, 0, k + 4], 76, False),  # not aligned
        (lambda X, i, k: te.if_then_else(i >= 5, X[i - 5, 0, k], 0), 80, True),
        (lambda X, i, k: te.if_then_else(i % 3 > 0, X[i, 0, k], 0), 80, False),
        (lambda X, i, k: X[127 - i, 0, k], 80, False),
    ],
)
def test_tma_copies_only_what_is_a_box_of_an_array(view, depth, is_a_box):
    X, B = te.placeholder((136, 3, 80), "float16"), te.placeholder((depth, 16), "float16")
    A = te.compute((128, depth), lambda i, k: view(X, i, k), name="A")
    k = te.reduce_axis((0, depth), name="k")
    C = te.compute(
        (128, 16), lambda i, j: te.sum(A[i, k].astype("float32") * B[k, j].astype("float32"), k)
    )
    s = staged([A, B, C], te.wgmma("float16", (64, 16, 32)))
    s[A].compute_inline()
    kernel = lw.build(s, [X, B, C], "cuda -arch=sm_90")
    assert ("lw_copy_box" in kernel.get_source("cu")) == is_a_box
    x, b = integers(136, 3, 80).astype("f2"), integers(depth, 16).astype("f2")
    a = call(lw.compile([X, A], "cuda"), [X, A], x)
    np.testing.assert_array_equal(call(kernel, [X, B, C], x, b), a.astype("f4") @ b.astype("f4"))


def test_sm_75_has_no_asynchronous_copies_and_a_shorter_product():
    args, inputs, answer = product((64, 96, 32))
    kernel = lw.build(staged(args, te.wmma("float16", (32, 32, 32))), args, "cuda -arch=sm_75")
    assert "m16n8k8" in kernel.get_source("ptx")
    np.testing.assert_array_equal(call(kernel, args, *inputs), answer)


def test_tf32_rounds_its_operands_and_no_rule_picks_it():
    args, _, _ = product((32, 48, 32), ("float32", "float32"))
    a, b = (np.random.default_rng(n).standard_normal(args[n].shape, "f4") for n in range(2))
    rounded = [
        ((x.view("u4") + 0x1000) & ~np.uint32(0x1FFF)).view("f4").astype("f8") for x in (a, b)
    ]
    got = run(staged(args, te.wmma("tf32", (16, 32, 16))), args, a, b)
    np.testing.assert_allclose(got, rounded[0] @ rounded[1], atol=2e-5)
    A, B = (te.placeholder((512, 512)) for _ in range(2))
    assert "mma" not in lw.compile([A, B, ops.matmul(A, B)], "cuda").get_source("ptx")


def changing(name, change):
    """The passes, with each instruction of that name changed."""

    def visit(stmt):
        is_it = isinstance(stmt, ir.Instruction) and stmt.name == name
        return change(stmt) if is_it else ir.map_parts(stmt, visit)

    def spoil(function, target):
        return ir.Function(function.name, function.params, function.outputs, visit(function.body))

    return insert(spoil, "insert_barriers", GPU_PASSES)


@pytest.mark.usefixtures("count")
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("await_arrival", lambda x: ir.Block(())),
        ("await_arrival", lambda x: ir.Instruction(x.name, (), x.places, (x.values[0] * 0,))),
        ("expect_bytes", lambda x: ir.Instruction(x.name, (16,), x.places)),
        ("await_copies", lambda x: ir.Block(())),
        ("await_copies", lambda x: ir.Instruction(x.name, (x.options[0] + 1,))),
        ("await_products", lambda x: ir.Instruction(x.name, (x.options[0] * 2,))),
        ("await_products", lambda x: x if x.options[0] else ir.Block(())),
        ("fence_shared", lambda x: ir.Block(())),
        ("begin_products", lambda x: ir.Block(())),
    ],
)
def test_the_emulator_notices_a_missing_wait_or_fence(name, change):
    args, inputs, answer = product((128, 96, 16))
    s = staged(args, te.wgmma("float16", (64, 16, 16)), stages=4)
    if name == "await_copies":  # sm_80 has no TMA
        s = staged(args, te.wmma("float16", (64, 16, 16)), stages=4)
    target = f"cuda -arch={ARCHES[name != 'await_copies']}"
    kernel = lw.build(s, args, target, passes=changing(name, change))
    try:
        assert (call(kernel, args, *inputs) != answer).any()
    except lw.LoopwrightError as error:
        assert "CUDA_ERROR" in str(error)


@pytest.mark.usefixtures("count")
def test_the_emulator_counts_bank_conflicts_only_without_the_swizzle(tmp_path, monkeypatch):
    def conflicts(kernel):
        monkeypatch.setenv("STAND_IN_CONFLICTS", str(log := tmp_path / str(id(kernel))))
        np.testing.assert_array_equal(call(kernel, args, *inputs), answer)
        return sum(map(int, log.read_text().split()))

    args, inputs, answer = product((128, 192, 128), result="float16")
    plain = lw.build(staged(args, te.wmma("float16", (64, 64, 64)), swizzled=False), args, "cuda")
    picks = [lw.compile(args, f"cuda -arch={arch}") for arch in ARCHES]
    assert conflicts(plain) > 1000
    assert list(map(conflicts, picks)) == [0, 0]


@pytest.mark.parametrize(
    ("arch", "wanted"), [("sm_80", "LDGSTS LDSM HMMA"), ("sm_90", "UTMALDG HGMMA")]
)
def test_the_main_loop_overlaps_copies_with_matrix_instructions(arch, wanted, tmp_path):
    A = te.placeholder((4096, 4096), "float16")
    (code,) = lw.compile(
        [A, B := te.placeholder(A.shape, A.dtype), ops.matmul(A, B)], f"cuda -arch={arch}"
    ).imported_modules
    code.save(cubin := tmp_path / "kernel.cubin")
    tool = find_nvidia_binary_utility("nvdisasm")
    text = subprocess.run([tool, "-c", cubin], capture_output=True, text=True, check=True).stdout
    loops = re.finditer(r"^(\.L_x_\d+):(?=(.*?)BRA `\(\1\))", text, re.MULTILINE | re.DOTALL)
    main = max((x[2] for x in loops), key=lambda body: body.count("MMA"))
    assert all(x in main for x in wanted.split())
    assert not re.search(r"\b(LDG|STS|LDL|STL)\b", main)
    assert "STG.E.128" in text


def test_a_pipeline_means_the_same_in_the_interpreter_and_its_text_parses():
    args, _, _ = product((32, 48, 16))
    s = staged(args, te.wmma("float16", (16, 16, 16)))
    assert lw.check(s, args, target="cuda").is_interpreted
    function = lw.lower(s, args).kernel
    assert "stages=3, swizzled=True" in str(function)
    for step in GPU_PASSES:
        assert str(ir.parse(str(function))) == str(function)
        function = step(function, Target("cuda"))


def test_a_script_names_the_intrinsic():
    args, _, _ = product((32, 64, 16), ("uint8", "int8"))
    s = staged(args, te.wmma(("uint8", "int8"), (16, 16, 32)), by_lines=(True, True))
    assert 'te.wmma(("uint8", "int8"), (16, 16, 32))' in s.script(args)


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("depth", [0, 5, 100])
def test_a_pipeline_takes_any_number_of_steps(stages, depth):
    X = te.placeholder((8, n := te.var("n")), "int32", "X")
    k = te.reduce_axis((0, n), name="k")
    Sums = te.compute((8,), lambda i: te.sum(X[7 - i, k], axis=k), name="Sums")
    s = te.create_schedule(Sums.op)
    step, inner = s[Sums].split(k, 8)
    copy = s[s.pack(X, Sums, [step, Sums.op.axis[0], inner])]
    s[Sums].bind(Sums.op.axis[0], TX)
    copy.set_scope("shared")
    copy.compute_at(s[Sums], step)
    fetch_together(copy, [(TX, 8)])
    copy.pipeline(stages)
    assert "cp.async" in lw.build(s, [X, Sums], "cuda").get_source("ptx")
    x = integers(8, depth)
    np.testing.assert_array_equal(run(s, [X, Sums], x), x.sum(1)[::-1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: te.wmma("float64"), "no WMMA of float64"),
        (lambda: te.wmma("int8", (16, 16, 16)), "multiples of 16, 8 and 32 bytes"),
        (lambda: te.wmma("float16", (256, 256, 16)), "at most 256 sums"),
        (lambda: te.wgmma("float16", (32, 64, 16)), "multiples of 64"),
        (lambda: te.wgmma("float16", None), "no WGMMA"),
    ],
)
def test_a_product_that_no_gpu_has_is_refused(make, message):
    with pytest.raises(lw.ScheduleError, match=message):
        make()


@pytest.mark.parametrize(
    ("arch", "swizzled", "message"),
    [("sm_90", False, "swizzle the copy"), ("sm_100", True, "needs sm_90, not sm_100")],
)
def test_wgmma_says_what_it_needs(arch, swizzled, message):
    args, _, _ = product((128, 32, 64))
    s = staged(args, te.wgmma("float16", (64, 64, 16)), swizzled=swizzled)
    with pytest.raises(lw.ScheduleError, match=message):
        lw.build(s, args, f"cuda -arch={arch}")
