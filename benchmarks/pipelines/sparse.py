"""Sums over ranges that are read from data. `Starts[i]` is where row i begins."""

import numpy as np

from benchmarks.pipelines.row import Row, normal
from loopwright import te


def csr_vector(Starts, Columns, Values, X):
    def row(i):
        k = te.reduce_axis((Starts[i], Starts[i + 1]), name="k")
        return te.sum(Values[k] * X[Columns[k]], axis=k)

    return te.compute((Starts.shape[0] - 1,), row)


def csr_matrix(Starts, Columns, Values, X):
    def element(i, j):
        k = te.reduce_axis((Starts[i], Starts[i + 1]), name="k")
        return te.sum(Values[k] * X[Columns[k], j], axis=k)

    return te.compute((Starts.shape[0] - 1, X.shape[1]), element)


def segment_sums(Starts, X):
    def element(i, j):
        k = te.reduce_axis((Starts[i], Starts[i + 1]), name="k")
        return te.sum(X[k, j], axis=k)

    return te.compute((Starts.shape[0] - 1, X.shape[1]), element)


def _starts(rng, rows, total):
    """Cuts at random, so most rows are short, a few are long, and some are empty."""
    return np.int32([0, *np.sort(rng.integers(0, total, rows - 1)), total])


def _csr(n, per_row, *dense):
    def draw(rng):
        places = np.unique(
            np.repeat(np.arange(n) * n, np.diff(_starts(rng, n, n * per_row)))
            + rng.integers(0, n, n * per_row)
        )
        starts = np.searchsorted(places, np.arange(n + 1) * n)
        return [np.int32(starts), np.int32(places % n), *normal(places.shape, (n, *dense))(rng)]

    return draw


def _segments(rng):
    return [_starts(rng, 10_000, 200_000), *normal((200_000, 32))(rng)]


def _segment_sums(starts, x):
    rows = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    return np.apply_along_axis(lambda column: np.bincount(rows, column, len(starts) - 1), 0, x)


def _csr_product(starts, columns, values, x):
    return _segment_sums(starts, (np.float64(values) * x[columns].T).T)


ROWS = [
    Row("CSR times vector, 100,000 rows of 20", csr_vector, _csr(100_000, 20), _csr_product),
    Row(
        "CSR times matrix, 20,000 rows of 20 by 64", csr_matrix, _csr(20_000, 20, 64), _csr_product
    ),
    Row("segment sums, 200,000x32 into 10,000", segment_sums, _segments, _segment_sums),
]
