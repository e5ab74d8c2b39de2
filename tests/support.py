"""Small programs, and ways to run them so that a stray access cannot go unnoticed."""

import ctypes
import mmap
import platform
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import loopwright as lw
from loopwright import te

ROOT = Path(__file__).parents[1]
HOST = platform.machine()

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def fenced(values, at_end=True):
    """A copy of `values` with a protected page just past its end, or just before its start."""
    values, page = np.asarray(values), mmap.PAGESIZE
    inner = -(-values.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for offset in (0, page + inner):
        assert _libc.mprotect(memory.ctypes.data + offset, page, 0) == 0
    start = page + (inner - values.nbytes) * at_end
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def poisoned(shape, dtype):
    """An array with a value that no test expects."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(1 if dtype == "bool" else 0xA5)
    return array


def call(kernel, args, *inputs, shapes=None):
    """Calls `kernel` with its arrays against either fence, and returns what it wrote."""
    outputs = args[len(inputs) :]
    shapes = shapes or [tensor.shape for tensor in outputs]
    results = []
    for at_end in (True, False):
        given = [
            fenced(np.asarray(value, arg.dtype), at_end) if isinstance(arg, te.Tensor) else value
            for arg, value in zip(args, inputs, strict=False)
        ]
        written = [
            fenced(poisoned(shape, tensor.dtype), at_end)
            for shape, tensor in zip(shapes, outputs, strict=True)
        ]
        kernel(*given, *written)
        results.append([array.copy() for array in written])
    np.testing.assert_equal(*([x.tobytes() for x in result] for result in results))
    return results[0][0] if len(outputs) == 1 else results[0]


def run(schedule, args, *inputs, target="llvm", shapes=None):
    """Builds `schedule` and calls it. The arguments after the inputs are the outputs."""
    return call(lw.build(schedule, args, target), args, *inputs, shapes=shapes)


def plainly(args, *inputs, shapes=None):
    """As `run`, with the loops as they were written."""
    return run(te.create_schedule(args[len(inputs) :]), args, *inputs, shapes=shapes)


def automatically(args, *inputs, shapes=None):
    """As `run`, with the schedule that `lw.compile` picks."""
    return call(lw.compile(args), args, *inputs, shapes=shapes)


def elementwise(function, *arrays, target="llvm"):
    """Applies a function of expressions to each element, with whole vectors and with a tail."""
    count = te.var("n")
    inputs = [te.placeholder((count,), array.dtype) for array in arrays]
    made = te.compute((count,), lambda i: function(*(tensor[i] for tensor in inputs)))
    outputs = made if isinstance(made, tuple) else (made,)
    s = te.create_schedule(outputs)
    s[outputs[0]].vectorize(outputs[0].op.axis[0])
    shapes = [arrays[0].shape] * len(outputs)
    return run(s, [*inputs, *outputs], *arrays, target=target, shapes=shapes)


def integers(*shape, dtype="float32", seed=0):
    """Small whole numbers, so that sums of their products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def matmul(rows, depth, columns, dtype="float32"):
    A = te.placeholder((rows, depth), dtype, name="A")
    B = te.placeholder((depth, columns), dtype, name="B")
    k = te.reduce_axis((0, depth), name="k")
    C = te.compute((rows, columns), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    return A, B, C


def assert_multiplies(kernel, A, B, C):
    a, b = integers(*A.shape, dtype=A.dtype), integers(*B.shape, dtype=B.dtype, seed=1)
    np.testing.assert_array_equal(call(kernel, [A, B, C], a, b), a @ b)


def sum_of(count):
    A = te.placeholder((count,), name="A")
    k = te.reduce_axis((0, count), name="k")
    return A, te.compute((), lambda: te.sum(A[k], axis=k), name="total")


def chain(*shape):
    """C = 2 * B, and B = A + 1."""
    A = te.placeholder(shape, name="A")
    B = te.compute(shape, lambda *i: A[i] + 1, name="B")
    return A, B, te.compute(shape, lambda *i: B[i] * 2, name="C")


def python(source, timeout=120, **options):
    """Runs `source` in a new interpreter, and returns what it printed."""
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{textwrap.dedent(source)}"
    return command(sys.executable, "-c", code, timeout=timeout, **options)


def command(*words, timeout=300, **options):
    done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compiler(arch):
    return "cc" if arch == HOST else f"{arch}-linux-gnu-gcc"


def fragile_product(shape, axes, dtype="float32"):
    """A product of floats that overflows unless taken in order: its arguments, input and answer."""
    X, product = te.placeholder(shape, dtype), te.comm_reducer(lambda a, b: a * b, lambda _: 1)
    along = {d: te.reduce_axis((0, shape[d])) for d in axes}

    def element(*kept):
        own = iter(kept)
        return product(
            X(*(along[d] if d in axes else next(own) for d in range(len(shape)))),
            axis=list(along.values()),
        )

    Y = te.compute([n for d, n in enumerate(shape) if d not in axes], element)
    x, huge = np.ones(shape, dtype), 2.0 ** (np.finfo(dtype).maxexp - 2)
    terms = np.moveaxis(x, axes, range(-len(axes), 0))
    terms[..., 0::2], terms[..., 1::2] = huge, 1 / huge
    return [X, Y], x, np.ones(Y.shape, dtype)
