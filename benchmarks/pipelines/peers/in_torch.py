"""The pipelines in PyTorch."""

import warnings
from functools import wraps

import torch
from torch.nn import functional

from benchmarks.pipelines.attention import CAP, SCALE, WINDOW
from benchmarks.pipelines.filters import RADIUS
from benchmarks.pipelines.images import BOX, LUMA, RESIZED
from benchmarks.pipelines.selection import K

_BLOCK = 128  # rows or queries at a time, so that their results stay in the cache


def _on_tensors(prepare):
    return wraps(prepare)(lambda *arrays: prepare(*map(torch.from_numpy, arrays)))


@_on_tensors
def unsharp(a):
    out, luma, taps = torch.empty_like(a), torch.tensor(LUMA), torch.tensor(BOX)

    def call():
        gray = torch.tensordot(luma, a, 1)
        padded = functional.pad(gray[None], (3, 3, 3, 3), "replicate")
        down = functional.conv2d(padded, taps.view(1, 1, -1, 1))
        blur = functional.conv2d(down, taps.view(1, 1, 1, -1))
        return torch.mul(2 - blur / gray, a, out=out)

    return call


@_on_tensors
def resize(a):
    return lambda: functional.interpolate(a[None], RESIZED, mode="bilinear")[0]


@_on_tensors
def histogram(a):
    return lambda: torch.bincount(a.view(-1), minlength=256)


@_on_tensors
def dilate(a):
    side = 2 * RADIUS + 1

    def call():
        down = functional.max_pool2d(a[None], (side, 1), 1, (RADIUS, 0))
        return functional.max_pool2d(down, (1, side), 1, (0, RADIUS))[0]

    return call


@_on_tensors
def integral(a):
    out = torch.empty(a.shape, dtype=torch.int32)
    return lambda: torch.cumsum(a, 1, dtype=torch.int32, out=out).cumsum_(0)


@_on_tensors
def lower_half(a):
    out = torch.empty(len(a), len(a))
    return lambda: torch.mm(a, a.T, out=out).tril_()


@_on_tensors
def solve(lower, b):
    return lambda: torch.linalg.solve_triangular(lower, b, upper=False)


@_on_tensors
def triangular_product(lower, b):
    out = torch.empty_like(b)

    def in_blocks():
        for start in range(0, len(b), _BLOCK):
            stop = start + _BLOCK
            torch.mm(lower[start:stop, :stop], b[:stop], out=out[start:stop])
        return out

    return {"whole": lambda: torch.mm(lower, b, out=out), "blocks": in_blocks}


def _csr(starts, columns, values, x):
    with warnings.catch_warnings(action="ignore"):  # that the format is in beta
        matrix = torch.sparse_csr_tensor(starts, columns, values, (len(starts) - 1, len(x)))
    return lambda: matrix @ x


csr_vector = _on_tensors(_csr)


def _bags(starts, indices, x, weights=None):
    return lambda: functional.embedding_bag(
        indices, x, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


@_on_tensors
def csr_matrix(starts, columns, values, x):
    return {"CSR": _csr(starts, columns, values, x), "bags": _bags(starts, columns, x, values)}


@_on_tensors
def segment_sums(starts, x):
    return _bags(starts, torch.arange(len(x), dtype=torch.int32), x)


def _fused(q, k, v, **options):
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], **options)[0]


@_on_tensors
def causal(q, k, v):
    return lambda: _fused(q, k, v, is_causal=True)


@_on_tensors
def sliding_window(q, k, v):
    """The fused kernel skips nothing that a mask hides, so each block gets only its own keys."""
    out, tokens = torch.empty_like(q), q.shape[1]
    seen = torch.ones(_BLOCK, WINDOW + _BLOCK, dtype=torch.bool).tril(WINDOW).triu(1)
    mask = torch.where(seen, 0.0, -torch.inf)

    def call():
        for start in range(0, tokens, _BLOCK):
            first, stop = max(start - WINDOW, 0), start + _BLOCK
            operands = q[:, start:stop], k[:, first:stop], v[:, first:stop]
            out[:, start:stop] = _fused(*operands, attn_mask=mask[:, first - stop :])
        return out

    return call


@_on_tensors
def soft_cap(q, k, v, bias):
    """The fused kernel has no soft cap."""
    out, scores = torch.empty_like(q), torch.empty(len(q), _BLOCK, k.shape[1])

    def call():
        for start in range(0, q.shape[1], _BLOCK):
            rows = slice(start, start + _BLOCK)
            torch.baddbmm(bias[rows], q[:, rows], k.mT, beta=1 / CAP, alpha=SCALE / CAP, out=scores)
            out[:, rows] = torch.softmax(scores.tanh_().mul_(CAP), 2, out=scores) @ v
        return out

    return call


@_on_tensors
def alibi(q, k, v, slopes):
    """Each block gets only the keys up to its end, and the last columns of one shared bias."""
    out, tokens = torch.empty_like(q), q.shape[1]
    ahead = torch.arange(float(tokens)) - torch.arange(tokens - _BLOCK, tokens)[:, None]
    mask, bias = torch.where(ahead <= 0, 0.0, -torch.inf), torch.empty(1, len(q), _BLOCK, tokens)

    def call():
        torch.addcmul(mask, slopes.view(1, -1, 1, 1), ahead, out=bias)
        for start in range(0, tokens, _BLOCK):
            stop = start + _BLOCK
            operands = q[:, start:stop], k[:, :stop], v[:, :stop]
            out[:, start:stop] = _fused(*operands, attn_mask=bias[..., -stop:])
        return out

    return call


@_on_tensors
def top_k(x):
    return lambda: torch.topk(x, K)


@_on_tensors
def running_sum(x):
    out = torch.empty_like(x)
    return lambda: torch.cumsum(x, 0, out=out)


@_on_tensors
def product(a, b):
    out = torch.empty(len(a), b.shape[1])
    return lambda: torch.mm(a, b, out=out)
