"""The caveats in docs/derivatives.md. As a program, this file is one of two ranks."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np
from loopwright.numpy import mpi
from tests.ranks import on_two_ranks

X = numpy.array([3.0, 1.0, 2.0])


@pytest.mark.parametrize(
    ("use", "in_numpy"),
    [
        (np.sort, False),
        (lambda x: np.quantile(x, 0.3), False),
        (lambda x: np.linalg.qr(x)[1], True),
    ],
)
def test_factorisations_run_in_numpy_and_sorting_does_not(use, in_numpy):
    f, x = lw.jit(use), numpy.diag(X) + 1
    numpy.testing.assert_allclose(f(x), use(x))
    assert any(node.primitive.name == "host" for node in f.graphs[0].nodes) == in_numpy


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
