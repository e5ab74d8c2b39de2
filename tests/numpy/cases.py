"""Expressions that use each function, in terms of `np` and of the arrays in `INPUTS`."""

# ruff: noqa: SIM905 (as lists, the formatter would give each name a line)

import numpy

_rng = numpy.random.default_rng(0)
_square = _rng.normal(size=(3, 3))

INPUTS = {
    "x": _rng.normal(size=(3, 4)),
    "y": _rng.normal(size=(3, 4)),
    "t": _rng.normal(size=(2, 3, 4)),
    "v": _rng.normal(size=4),
    "w": _rng.normal(size=7),
    "s": numpy.array(0.7),
    "p": _rng.uniform(0.1, 0.9, (3, 4)),  # in the domain of most functions
    "a": _rng.normal(size=(3, 3)),
    "b": _rng.normal(size=(2, 3, 3)),
    "h": _square @ _square.T + numpy.eye(3),  # positive definite
    "i": _rng.integers(0, 3, (3, 4)),
    "j": numpy.array([2, 0, 2, 1], numpy.int32),
    "m": _rng.random((3, 4)) < 0.5,
}
GAPS = "np.where(m, np.nan, x)"

UNARY = """absolute fabs negative positive conjugate square reciprocal cbrt exp exp2 expm1 sin cos
tan arctan sinh cosh tanh arcsinh deg2rad radians rad2deg degrees sinc real copy ravel transpose
flip flipud fliplr rot90 matrix_transpose squeeze atleast_1d atleast_2d atleast_3d asarray array
asanyarray ascontiguousarray sum prod max min amax amin mean var std ptp cumsum cumprod median
average sort diff gradient trapezoid tril triu diag diagflat diagonal trace cov corrcoef
unstack nan_to_num linalg.norm linalg.pinv linalg.qr linalg.svdvals linalg.vector_norm
linalg.matrix_norm linalg.cond linalg.trace linalg.diagonal linalg.matrix_transpose""".split()
ON_UNIT = "sqrt log log2 log10 log1p arcsin arccos arctanh".split()
BINARY = """add subtract multiply divide remainder fmod maximum minimum fmax fmin hypot arctan2
logaddexp logaddexp2 copysign divmod""".split()
REDUCTIONS = "sum prod max min mean var std ptp median average".split()
SKIPPING = "nansum nanprod nanmean nanvar nanstd nanmax nanmin nancumsum nancumprod".split()
SQUARE = "inv det slogdet eigh eigvalsh svd qr pinv".split()
COMPARISONS = "equal not_equal less less_equal greater greater_equal".split()
LOGICAL = "logical_and logical_or logical_xor".split()
BITWISE = "bitwise_and bitwise_or bitwise_xor left_shift right_shift".split()

DIFFERENTIABLE = [
    *(f"np.{name}(x)" for name in UNARY),
    *(f"np.{name}(p)" for name in ON_UNIT),
    *(f"np.{name}(x, v)" for name in BINARY),
    *(f"np.{name}.outer(v, w)" for name in BINARY[:-1]),
    *(f"np.{name}(t, (0, -1), keepdims=True)" for name in REDUCTIONS),
    *(f"np.{name}(t, axis=1)" for name in REDUCTIONS),
    *(f"np.{name}({GAPS})" for name in SKIPPING),
    *(f"np.linalg.{name}(b)" for name in SQUARE),
    *(f"np.linalg.norm(t, {order}, (2, 1))" for order in "1 -1 2 -2 np.inf 'nuc' 'fro'".split()),
    *(f"np.linalg.norm(x, {order}, 1, True)" for order in "1 2 3 np.inf -np.inf".split()),
    *(f"np.{f}.reduce(x)" for f in "add multiply maximum minimum logaddexp".split()),
    *(f"np.{f}.accumulate(w)" for f in "add multiply maximum minimum logaddexp".split()),
    *(f"after(np.{f}.at, x, (j, slice(None)), v)" for f in "add subtract maximum minimum".split()),
    *(f"np.pad(x, (1, 2), {mode!r})" for mode in "constant edge reflect symmetric wrap".split()),
    *(
        f"np.{f}({pair}, {mode!r})"
        for f in ("convolve", "correlate")
        for pair in ("w, v", "v, w")
        for mode in ("valid", "same", "full")
    ),
    *(f"np.{name}(x, x[0])" for name in ("matvec", "vecdot") if hasattr(numpy, name)),
    *(["np.vecmat(a[0], x)"] if hasattr(numpy, "vecmat") else []),
    *"""
np.arccosh(p + 1); np.power(p, x); x ** 2; x ** 3; 2 ** x; np.float_power(p, 1.5); np.modf(3 * x)
np.ldexp(x, j); np.heaviside(i, x); np.clip(x, -0.5, p); x.clip(max=0.2); np.sinc(x / 10)
np.logaddexp(x, x); np.hypot(x, 0); np.logaddexp(x, -np.inf); np.sinc(x - x[0, 0])
np.add(x, y, out=p.copy(), where=m); np.log(x, out=y.copy(), where=x > 0)
np.sum(x, where=m, initial=s); np.max(x, 1, where=m, initial=-9.0); np.mean(x, where=m)
np.sum(x, 0, None, None, True); np.mean(x, 0, None, v.copy())
np.var(x, 1, ddof=1); t.std((0, 1), ddof=1); np.cumsum(x, 1); np.cumprod(x, 0)
np.average(x, 1, p[0], True); np.average(t, (2, 1), p.T); np.cov(x, y, False, ddof=0)
np.quantile(t, [0.2, 0.5], 1, keepdims=True); np.percentile(x, 30); np.partition(w, 3)[3]
np.matmul(t, x.T); x @ v; np.dot(x, y.T); np.dot(t, t.mT); np.dot(s, x); v.dot(v); np.inner(t, x)
np.vdot(x, y); np.outer(x, v); np.tensordot(t, x); np.tensordot(t, x, ([2, 1], [1, 0]))
np.einsum("...ij,kj->...ik", t, x); np.einsum("ii", a); np.einsum("ij,jk,k", a, x, v)
np.einsum(x, [0, 1], v, [1], [0]); np.kron(x, v); np.cross(a, b); np.cross(x, y, axis=0)
np.diag(v, -1); np.diag(x, 1); np.diagonal(t, -1, 2, 0); np.tril(t, 1); np.triu(v, -1)
np.reshape(t, (4, -1)); x.reshape(2, 6, order="F"); x.T.ravel(); x.flatten("F"); x.flat[2:9]
np.expand_dims(x, (0, 2)); np.swapaxes(t, 0, 2); np.moveaxis(t, 0, -1); np.rollaxis(t, 2)
np.rot90(t, 3, (2, 0)); np.broadcast_to(v, (2, 4)); np.broadcast_arrays(v, t); np.astype(x, x.dtype)
np.split(x, 2, 1); np.array_split(w, 3); np.hsplit(x, [1, 3]); np.vsplit(x, 3); np.dsplit(t, 2)
np.lib.stride_tricks.sliding_window_view(x, (2, 3)); np.array([[s, 1], [v[0], 2.5]], ndmin=3)
np.concatenate([x, y], -1); np.concatenate((x, v), None); np.stack([x, y], 1); np.vstack([x, v])
np.hstack([s, v]); np.dstack([x, y]); np.column_stack([v, x.T]); np.append(x, s); np.r_[v, 0:3, s]
np.c_[v, v]; np.block([[a, x], [a, y]]); np.tile(x, (2, 1, 2)); np.repeat(x, 2)
x.repeat([1, 0, 2], 0)
np.roll(x, 5); np.roll(t, (1, -1), (0, 2)); np.roll(w, j[0]); np.pad(x, 1, constant_values=(s, 2))
np.delete(x, [0, 2], 1); np.insert(x, 1, v, 0); np.resize(w, (3, 4)); np.meshgrid(v, w)
np.apply_along_axis(lambda row: np.outer(row, row), 1, t); np.full((2, 4), v); np.full_like(x, s)
np.linspace(s, 2, 5); np.linspace(v, s, 3, False, True, axis=1); np.logspace(s, 1, 4)
np.where(m, x, 0); np.where(x > 0, s, v); np.select([m, x > 0], [x, y], s); np.choose(i, [x, v, s])
np.take(x, j, 1); np.take(x, 7 * i, mode="wrap"); np.take_along_axis(x, i, 0); np.sort(t, 1)
np.compress(m[0], x, 1); np.extract(m, x); np.bincount(j, v, 5)
after(np.copyto, x, v, "same_kind", m); after(np.put, x, [5, 1], v[:2]); after(np.putmask, x, m, w)
after(np.put_along_axis, x, i[:1], v, 0); after(np.fill_diagonal, a, v[:3])
np.diff(x, 2, 0, s, y); np.gradient(x, s, axis=1); np.trapezoid(x, v); np.polyval(v, x)
np.vander(v, 3); np.asfortranarray(x)
np.lib.stride_tricks.as_strided(t, (2, 2, 3), (t.strides[1], *t.strides[1:]))
np.interp(x, np.sort(v), w[:4]); np.interp(v, np.linspace(-3, 3, 70), np.tile(w, 10), right=s)
np.linalg.solve(b, x); np.linalg.solve(a, v[:3]); np.linalg.cholesky(h); np.linalg.eigh(a, "U")
np.linalg.cholesky(h, upper=True); np.linalg.svd(x, False); np.linalg.svd(t.mT, False)
np.linalg.qr(x.T); np.linalg.qr(x, "r"); np.linalg.pinv(x.T); np.linalg.lstsq(x.T, v)
np.linalg.lstsq(x, a); np.linalg.matrix_power(b, 5); np.linalg.matrix_power(h, -2)
np.linalg.cond(h, 1)
np.linalg.multi_dot([v, x.T, a, y]); np.linalg.matmul(a, x); np.linalg.vecdot(x, y, axis=0)
np.linalg.outer(v, w); np.linalg.tensordot(x, y); np.linalg.cross(a, h)
x[j, j]; t[1, :, j]; x[m]; t[..., j[0]]; w[j[0] : j[0] + 3]; x[::-1, None, 1::2]
""".replace("\n", ";")
    .strip(";")
    .split(";"),
]

# Their results are integers or steps, or else have no derivative.
OTHERS = [
    *(f"np.{name}(3 * x)" for name in "floor ceil trunc rint fix round around sign imag".split()),
    *(f"np.{name}(x / i)" for name in "isnan isinf isfinite isposinf isneginf signbit".split()),
    *(f"np.{name}(i, j)" for name in (*COMPARISONS, *LOGICAL, *BITWISE, "floor_divide")),
    *(f"np.{name}.outer(j, j + 1)" for name in (*COMPARISONS, *LOGICAL, *BITWISE)),
    *(f"np.{f}.outer(p, v)" for f in "floor_divide power float_power heaviside".split()),
    *(f"np.{name}(m)" for name in "nonzero flatnonzero argwhere where invert logical_not".split()),
    *(f"np.{name}(m, 1)" for name in "any all count_nonzero sum mean cumsum max".split()),
    *(f"np.{f}.{way}(m)" for f in LOGICAL[:2] for way in ("reduce", "accumulate")),
    *(f"np.{name}(j)" for name in (*"sum mean var sqrt floor sign square median".split(), "sinc")),
    *(f"np.{name}(x)" for name in "zeros_like ones_like shape ndim size argmax argsort".split()),
    *(f"np.{name}(a)" for name in "tril_indices_from triu_indices_from diag_indices_from".split()),
    *(f"np.{name}(j[0] + 1)" for name in "zeros ones eye identity tri arange hanning".split()),
    *(f"np.{name}(j[0] + 1)" for name in "hamming blackman bartlett tril_indices".split()),
    *(f"np.{name}(j[0] + 1)" for name in "triu_indices diag_indices broadcast_shapes".split()),
    *"""
np.empty(j[0]).shape; np.empty_like(x).shape; np.indices((j[0], 3)); np.ix_(j, j)
np.iscomplexobj(x)
np.isrealobj(x); np.result_type(x, j).itemsize; np.fromiter(iter(j), int); np.from_dlpack(j)
np.argmin(t, 1, keepdims=True); np.round(x, 2); np.round(i * 17, -1); np.ldexp.outer(v, j)
np.isclose(x, x + m * 1e-3); np.allclose(x, y); np.array_equal(x, x); np.nan_to_num(x / i * m)
np.bincount(j); m @ m.T; np.dot(m, m.T); m + m; j.astype(np.uint8) < 300; np.clip(j, 1, 2**40)
np.log10(10.0 ** np.arange(9) + 0 * s) // 1; after(np.multiply.at, x, j, v); np.linalg.svd(x)[1]
np.float32(x); np.sum(x, dtype=np.float32); np.linalg.qr(x.T, "complete"); np.median(x / i * m, 0)
""".replace("\n", ";")
    .strip(";")
    .split(";"),
]
DIFFERENTIABLE, OTHERS = ([case.strip() for case in cases] for cases in (DIFFERENTIABLE, OTHERS))
