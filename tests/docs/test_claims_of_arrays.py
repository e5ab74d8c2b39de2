"""The caveats in docs/derivatives.md. As a program, this file is one of two ranks."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np
from loopwright.numpy import mpi
from loopwright.numpy._jit import scalars
from tests.docs.test_tables import part
from tests.ranks import on_two_ranks

X = numpy.array([3.0, 1.0, 2.0])


def test_pythons_min_is_a_branch_and_numpys_is_not():
    for least, traces in ((min, 2), (np.minimum, 1)):
        f = lw.jit(lambda x, least=least: x * least(x[0], 1.0))
        assert (f(X).tolist(), f(-X).tolist(), len(f.graphs)) == ([3, 1, 2], [9, 3, 6], traces)


def test_math_gives_nan_outside_its_domain():
    f = lw.jit(lambda x, rate: x * math.sqrt(rate))
    assert f(X, 4.0).tolist() == [6, 2, 4]
    assert numpy.isnan(f(X, -4.0)).all()


def test_the_listed_functions_of_math_are_traced_and_another_is_a_guard():
    assert part("derivatives", "In `math`,", "can take them") == set(scalars._OURS)
    f = lw.jit(lambda x, cosine: x * math.acos(cosine))
    assert [f(X, cosine)[1] for cosine in (1.0, -1.0)] == [0, math.pi]
    assert len(f.graphs) == 2


def test_a_number_becomes_an_input_once_it_has_changed_twice_and_a_string_never():
    taking, naming = lw.jit(lambda x, n: x * n), lw.jit(lambda x: x * rate)
    measuring = lw.jit(lambda x, text: x * len(text))
    for n in range(2, 6):
        rate = float(n)
        assert taking(X, n)[1] == naming(X)[1] == measuring(X, "a" * n)[1] == n
    assert [len(f.graphs) for f in (taking, naming, measuring)] == [3, 3, 4]


def test_files_long_lists_and_the_text_of_floats_are_frozen(tmp_path):
    (path := tmp_path / "scale").write_text("2")
    short, long = [numpy.ones(3)] + [None] * 999, [numpy.ones(3)] + [None] * 1000
    f = lw.jit(lambda x: (x * int(path.read_text()), x * short[0], x * long[0], f"{x[0]:.1f}"))
    f(X)
    path.write_text("5")
    short[0] = long[0] = numpy.full(3, 7.0)
    *arrays, text = f(-X)
    assert ([x[1] for x in arrays], text) == ([-2, -7, -1], "3.0")


def test_each_mask_is_a_path():
    f = lw.jit(lambda x: x[x > 1].sum())
    assert [f(x) for x in (X, X * [2, 1, 2], X[[1, 0, 2]])] == [5, 10, 5]
    assert len(f.graphs) == 2


def test_a_compiled_call_that_fails_writes_nothing():
    @lw.jit
    def f(x, at):
        x += 1
        return x[at]

    x = np.zeros(3)
    f(x, numpy.array([0]))
    with pytest.raises((lw.LoopwrightError, IndexError), match="out of"):
        f(x, numpy.array([9]))
    assert x.tolist() == [1, 1, 1]


def test_a_traced_call_that_fails_writes_nothing():
    @lw.jit
    def f(x):
        x += 1
        raise KeyError

    with pytest.raises(KeyError):
        f(x := np.zeros(3))
    assert x.tolist() == [0, 0, 0]


def test_compiled_results_are_row_major():
    f, x = lw.jit(lambda x: x * 2), numpy.ones((2, 3), order="F")
    assert all(numpy.asarray(f(x)).flags.c_contiguous for _ in range(2))


@pytest.mark.parametrize(
    "use", [np.sort, lambda x: np.quantile(x, 0.3), lambda x: np.linalg.qr(x)[1]]
)
def test_sorting_quantiles_and_factorisations_run_in_numpy(use):
    f, x = lw.jit(use), numpy.diag(X) + 1
    numpy.testing.assert_allclose(f(x), use(x))
    assert any(node.primitive.name == "host" for node in f.graphs[0].nodes)


@pytest.mark.parametrize("use", [np.linalg.cholesky, lambda x: np.linalg.eigh(x)[0] ** 2])
def test_a_factorisation_is_differentiated_by_the_triangle_that_it_reads(use):
    gradient = lw.grad(lambda x: use(x).sum())(numpy.diag(X) + 1)
    numpy.testing.assert_array_equal(gradient != 0, numpy.tri(3))


def test_a_write_to_an_argument_stays_inside_the_function():
    def f(x):
        x *= 2
        return np.sum(x)

    assert lw.grad(f)(x := np.array(X)).tolist() == [2, 2, 2]
    assert x.tolist() == [3, 1, 2]


def test_weights_are_saved_and_loaded(tmp_path):
    np.save(tmp_path / "w.npy", w := np.array(X))
    np.savez(tmp_path / "w.npz", w=w)
    with np.load(tmp_path / "w.npz") as archive:
        for loaded in (archive["w"], np.load(tmp_path / "w.npy"), pickle.loads(pickle.dumps(w))):
            assert lw.grad(lambda w: np.sum(w * w))(loaded).tolist() == [6, 2, 4]


def test_the_caveats_of_several_ranks():
    done = on_two_ranks("-m", "mpi4py", "-rc", "thread_level=funneled", "-m", __name__)
    assert "all passed" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 7, "sys.exit on one rank ends the job"


if __name__ == "__main__":
    from mpi4py import MPI

    rank = mpi.rank()
    for differing in (lambda: mpi.all_reduce(X, ["sum", "max"][rank]), lambda: mpi.gather(X, rank)):
        with pytest.raises(lw.LoopwrightError, match="the same collective call"):
            differing()
    with ThreadPoolExecutor(1) as pool, pytest.raises(lw.LoopwrightError, match="THREAD_MULTIPLE"):
        pool.submit(mpi.all_reduce, X).result()
    mpi.send(X, 1 - rank)
    MPI.COMM_WORLD.probe(status=(status := MPI.Status()))
    assert (status.tag, mpi.recv(X, 1 - rank).tolist()) == (19543, [3, 1, 2])
    MPI.COMM_WORLD.barrier()
    if rank == 0:
        print("all passed", flush=True)
    MPI.COMM_WORLD.barrier()
    if rank == 1:
        raise SystemExit(7)
    mpi.recv(X, 1)
