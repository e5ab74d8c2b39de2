"""A matrix product from definition to C library: write it, schedule it, tune it, export it.

`make demo` runs this file. Read it from the top, and each step builds on the one before.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import loopwright as lw
from loopwright import autotune, te


# 1. Say what to compute. C[i, j] is a sum over k, and nothing here says in which order.
def define(rows, depth, columns):
    A = te.placeholder((rows, depth), name="A")
    B = te.placeholder((depth, columns), name="B")
    k = te.reduce_axis((0, depth), name="k")
    C = te.compute((rows, columns), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    return A, B, C


# 2. Say how. A schedule changes the speed and never the answer, so no factor has to divide.
def schedule_by_hand(A, B, C):
    s = te.create_schedule(C.op)
    (i, j), (k,) = C.op.axis, C.op.reduce_axis
    # A tile of C stays in registers: 6 rows of 2 vectors with AVX2, and of 4 with more registers.
    target = lw.target.Target("llvm")
    width = target.vector_bytes // 4 * target.registers // 8
    i_tile, j_tile, i_row, j_lane = s[C].tile(i, j, 6, width)
    # A block of B, 512 deep and 128 wide, stays in the level 2 cache. Threads take column blocks.
    j_block, j_tile = s[C].split(j_tile, 128 // width)
    k_block, k_step = s[C].split(k, 512)
    k_step, k_unrolled = s[C].split(k_step, 4)
    s[C].reorder(j_block, k_block, i_tile, j_tile, k_step, k_unrolled, i_row, j_lane)
    s[C].parallel(j_block)
    s[C].unroll(k_unrolled)
    s[C].unroll(i_row)
    s[C].vectorize(j_lane)
    s[C].prefetch(C, j_tile, 0)
    # Copy each block of B into the order in which the tiles read it.
    packed = s.pack(B, C, [j_block, j_tile, k, j_lane])
    _, tile, row, lane = packed.op.axis
    s[packed].compute_at(s[C], k_block)
    s[packed].reorder(row, tile)
    s[packed].vectorize(lane)
    return s


def main(size, seconds):
    A, B, C = define(size, size, size)
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    c = np.empty((size, size), np.float32)

    def report(label, kernel, calls=30):
        """Checks a kernel against NumPy, and prints its speed."""
        expected = a @ b
        time.sleep(0.5)  # lets the threads of whatever ran last go to sleep
        c.fill(np.nan)
        times = []
        for _ in range(calls):
            start = time.perf_counter()
            kernel(a, b, c)
            times.append(time.perf_counter() - start)
        np.testing.assert_allclose(c, expected, atol=1e-3)
        median = statistics.median(times)
        return f"{label:<12} {median * 1e3:9.2f} ms {2 * size**3 / median / 1e9:7.1f} GFLOPS"

    heading("The plain schedule: the loops as they were written")
    plain = te.create_schedule(C.op)
    print(lw.lower(plain, [A, B, C], name="matmul"))
    table = [report("unscheduled", lw.build(plain, [A, B, C]), calls=1)]

    heading("Scheduled by hand")
    by_hand = schedule_by_hand(A, B, C)
    print(by_hand)
    table.append(report("by hand", lw.build(by_hand, [A, B, C])))

    # 3. Or let the tuner say how. It reads the index expressions, and measures what looks best.
    heading(f"Tuned for {seconds:g} seconds")
    with tempfile.TemporaryDirectory() as folder:
        result = autotune.tune([A, B, C], seconds=seconds, log=Path(folder) / "matmul.jsonl")
    print(result.script())
    matmul = result.build(name="matmul")
    table += [report("tuned", matmul), report("NumPy", np.matmul)]

    heading(f"Side by side, {size} x {size} x {size}")
    print(*table, sep="\n")

    # 4. Ship it. The library needs no Python and no Loopwright, only the C library.
    heading("Exported, and called from C")
    with tempfile.TemporaryDirectory() as folder:
        matmul.export_library(Path(folder) / "libmatmul.so")
        print((Path(folder) / "libmatmul.h").read_text(), flush=True)
        source = Path(__file__).with_suffix(".c").absolute()
        flags = [f"-DSIZE={size}", "-O2", "-I.", "-L.", "-lmatmul", "-Wl,-rpath,$ORIGIN"]
        subprocess.run(["cc", source, "-o", "main", *flags], cwd=folder, check=True)
        subprocess.run(["./main"], cwd=folder, check=True)


def heading(text):
    print(f"\n== {text}\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="of each square matrix")
    parser.add_argument("--seconds", type=float, default=30, help="to tune for")
    main(**vars(parser.parse_args()))
