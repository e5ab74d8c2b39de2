"""Three schedules for a GPU, by hand, and then the automatic one.

Each is compiled. If there is a GPU, it is also run and timed.
"""

import argparse

import numpy as np

import loopwright as lw
from loopwright import te

BLOCK_X, BLOCK_Y = te.thread_axis("blockIdx.x"), te.thread_axis("blockIdx.y")
THREAD_X, THREAD_Y, THREAD_Z = (te.thread_axis(f"threadIdx.{x}") for x in "xyz")


def row_sums(size):
    """A warp takes a row. Its threads read neighbours, and combine their totals by shuffles."""
    X = te.placeholder((size, size), name="X")
    k = te.reduce_axis((0, size), name="k")
    Sums = te.compute((size,), lambda i: te.sum(X[i, k], axis=k), name="Sums")

    s = te.create_schedule(Sums.op)
    block, row = s[Sums].split(Sums.op.axis[0], 8)
    _, lane = s[Sums].split(k, 32)
    s[Sums].bind(block, BLOCK_X)
    s[Sums].bind(row, THREAD_Y)
    s[Sums].bind(lane, THREAD_X)
    return s, [X, Sums]


def product(size, dtype):
    A = te.placeholder((size, size), dtype, name="A")
    B = te.placeholder((size, size), dtype, name="B")
    k = te.reduce_axis((0, size), name="k")
    return A, B, te.compute((size, size), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")


def stage_tiles(s, A, B, C, depth, threads):
    """Gives each block 64 x 64 outputs, and the tiles that those need in shared memory.

    It returns the rows and the columns of a block, the loop over tiles, and the steps in one.
    """
    row_block, column_block, rows, columns = s[C].tile(*C.op.axis, 64, 64)
    tile, steps = s[C].split(C.op.reduce_axis[0], depth)
    s[C].bind(row_block, BLOCK_Y)
    s[C].bind(column_block, BLOCK_X)
    # A pack is indexed by loops, and its last tile is filled up with zeros, so any size will do.
    for operand, loops in (
        (A, [row_block, tile, rows, steps]),
        (B, [column_block, tile, steps, columns]),
    ):
        copy = s[s.pack(operand, C, loops)]
        copy.set_scope("shared")
        copy.compute_at(s[C], tile)
        copy.double_buffer()
        # All the threads fetch it together, with wide loads. The barriers are put in for us.
        rest, lanes = copy.split(copy.fuse(*copy.op.axis[2:]), 4)
        copy.vectorize(lanes)
        for thread, count in threads.items():
            rest, own = copy.split(rest, count)
            copy.bind(own, thread)
    return rows, columns, tile, steps


def tiled(size):
    """Each thread keeps 4 x 4 sums in registers."""
    A, B, C = product(size, "float32")
    s = te.create_schedule(C.op)
    rows, columns, tile, steps = stage_tiles(s, A, B, C, 16, {THREAD_X: 16, THREAD_Y: 16})
    y, x, i, j = s[C].tile(rows, columns, 4, 4)
    s[C].reorder(y, x, tile, steps, i, j)
    s[C].bind(y, THREAD_Y)
    s[C].bind(x, THREAD_X)
    s[C].unroll(i)
    s[C].vectorize(j)
    return s, [A, B, C]


def on_tensor_cores(size):
    """Each warp keeps 32 x 32 sums in its registers. The warp itself is threadIdx.x."""
    A, B, C = product(size, "float16")
    s = te.create_schedule(C.op)
    threads = {THREAD_X: 32, THREAD_Y: 2, THREAD_Z: 2}
    rows, columns, tile, steps = stage_tiles(s, A, B, C, 32, threads)
    z, y, i, j = s[C].tile(rows, columns, 32, 32)
    s[C].reorder(z, y, tile, i, j, steps)
    s[C].bind(z, THREAD_Z)
    s[C].bind(y, THREAD_Y)
    s[C].tensorize(i, te.wmma("float16", (32, 32, 32)))
    for copy in (s[x] for x in s[C].op.input_tensors):
        copy.pipeline(3)  # by asynchronous copies, two tiles ahead
        copy.swizzle()
    return s, [A, B, C]


def show(title, module, args):
    (code,) = module.imported_modules
    registers = ", ".join(str(usage.registers) for usage in code.usage.values())
    print(f"{title}: {len(code.get_source().splitlines())} lines of CUDA C, {registers} registers")
    if lw.cuda().exist:
        arrays = [lw.nd.array(np.ones(x.shape, x.dtype), lw.cuda()) for x in args]
        seconds = module.time_evaluator()(*arrays).mean
        assert (arrays[-1].numpy() == args[0].shape[1]).all()
        print(f"  right, in {seconds * 1e3:.3f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="64 or more")
    size = parser.parse_args().size
    for schedule in (row_sums, tiled, on_tensor_cores):
        s, args = schedule(size)
        show(schedule.__name__, lw.build(s, args, target="cuda"), args)
    show("automatic", lw.compile(args, target="cuda"), args)


if __name__ == "__main__":
    main()
