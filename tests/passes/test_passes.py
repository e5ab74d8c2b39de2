"""Each pass, as its input and its output."""

import textwrap

import loopwright as lw
from loopwright import passes

AVX2 = lw.target.Target("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell")
HEAD = "def f(A: float32[n, 20], H: float16[20], B: out(float32[100]), *, n: index):"


def assert_rewrites(step, before, after):
    before, after = (textwrap.indent(textwrap.dedent(x), "    ").rstrip() for x in (before, after))
    result = str(step(lw.ir.parse(HEAD + before), AVX2))
    assert result == HEAD + after


def test_fit_vectors_cuts_a_loop_to_the_registers():
    assert_rewrites(
        passes.fit_vectors,
        """
        for i in vectorized(20):
            B[i] = 0.0
        """,
        """
        for i.vector in unrolled(2):
            for i.lane in vectorized(8):
                B[i.vector * 8 + i.lane] = 0.0
        for i.lane_1 in vectorized(4):
            B[i.lane_1 + 16] = 0.0
        """,
    )


def test_partition_loops_peels_the_padding():
    assert_rewrites(
        passes.partition_loops,
        """
        for i in range(24):
            B[i] = A[0, i - 2] if 2 <= i and i < 22 else 0.0
        """,
        """
        for i in range(2):
            B[i] = 0.0
        for i_1 in range(20):
            B[i_1 + 2] = A[0, i_1]
        for i_2 in range(2):
            B[i_2 + 22] = 0.0
        """,
    )


def test_flatten_undoes_a_fuse():
    assert_rewrites(
        passes.flatten,
        """
        for f in range(100):
            B[f] = A[f // 20, f % 20]
        """,
        """
        for f in range(100):
            B[f] = A[f]
        """,
    )


def test_legalize_fp16_rounds_each_result():
    assert_rewrites(
        passes.legalize_fp16,
        """
        B[0] = float32(H[0] * float16(3.0))
        """,
        """
        B[0] = float32(float16(float32(H[0]) * 3.0))
        """,
    )


def test_expand_math_multiplies_out_a_small_power():
    assert_rewrites(
        passes.expand_math,
        """
        B[0] = power(A[0], 2.0) + power(A[1], 2.5)
        """,
        """
        B[0] = rounded(A[0] * A[0]) + extern(float32, 'powf', A[1], 2.5)
        """,
    )


def test_vectorize_makes_ramps_and_broadcasts():
    assert_rewrites(
        passes.vectorize,
        """
        for i in vectorized(8):
            B[i + 1] = A[i * 2] * A[0]
        """,
        """
        B[ramp(1, 1, 8)] = A[ramp(0, 2, 8)] * broadcast(A[0], 8)
        """,
    )


def test_vectorize_reads_a_fixed_pattern_as_neighbours():
    assert_rewrites(
        passes.vectorize,
        """
        for i in vectorized(4):
            B[i] = A[i // 2]
        """,
        """
        B[ramp(0, 1, 4)] = shuffle(A[ramp(0, 1, 2)], A[ramp(0, 1, 2)], 0, 0, 1, 1)
        """,
    )


def test_plan_storage_gives_a_slot_to_the_next_buffer():
    body = """
        P[0] = 1.0
        B[0] = P[0]
        Q[0] = 2.0
        B[1] = Q[0]
        """
    assert_rewrites(
        passes.plan_storage,
        """
        P = allocate(float32[4096])
        Q = allocate(float32[8192])"""
        + body,
        """
        slot0 = workspace(32768)
        P = allocate(float32[4096], slot0)
        Q = allocate(float32[8192], slot0)"""
        + body,
    )


def test_unroll_decides_the_conditions_of_each_copy():
    assert_rewrites(
        passes.unroll,
        """
        for i in unrolled(3):
            if i != 1:
                B[i] = 0.0
        """,
        """
        B[0] = 0.0
        B[2] = 0.0
        """,
    )


def test_transpose_tiles_loads_pieces_of_rows():
    before = "".join(f"\n    B[ramp({4 * n}, 1, 4)] = A[ramp({n}, 20, 4)]" for n in range(4))
    after = str(passes.transpose_tiles(lw.ir.parse(HEAD + before), AVX2))
    assert ", 20, 4)" not in after
    assert all(f"A[ramp({20 * row}, 1, 4)]" in after for row in range(4))


def test_plan_storage_keeps_a_buffer_that_is_only_prefetched():
    body = """
        P = allocate(float32[4])
        prefetch(P[0])
        """
    assert_rewrites(passes.plan_storage, body, body)
