"""Draws calls, from PyTorch's OpInfo samples and from `operators.py`."""

import functools
import itertools
import random
import re
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from tests.bridges.torch_differential.operators import OPERATORS
from tests.bridges.torch_differential.values import DTYPES, Kept, Operand

_LARGEST = 20_000  # elements of a sample
_LEFT_OUT = re.compile(
    # Their results are not defined.
    r"(new_)?empty.*|resize.*"
    # They have no converter, so they would only take time.
    r"|fft\..*|i?stft|.*(svd|eig|cholesky|qr|solve|lstsq|pinv|inv(_ex|erse)?$|det$|ldl|lu_).*|lu"
    r"|linalg\.(lu|cond|matrix_rank|matrix_power|householder_product|tensorinv).*|pca_lowrank"
    r"|special\..*(bessel|polynomial|airy).*|.*polygamma.*|jiterator.*|sparse\..*|to_sparse"
    r"|(torch\.ops\.|_segment|_chunk|hist|bincount|unique|geqrf|ormqr|matrix_exp).*"
)


class Call(NamedTuple):
    """`function` takes a tensor for each operand."""

    name: str
    function: Callable
    operands: list[Operand]
    text: str

    @property
    def gradients(self):
        return sum(x.needs_gradient for x in self.operands)

    def __str__(self):
        return f"{self.name}{self.text}{' and its gradients' * bool(self.gradients)}"


def keys(seed, only=""):
    """An endless series. A round has each OpInfo once, and each of `OPERATORS` by its weight."""
    own = [name for name, (_, weight) in OPERATORS.items() for _ in range(weight)]
    names = [name for name in [*_infos(), *own] if re.search(only, name)]
    rng = random.Random(seed)
    while names:
        rng.shuffle(names)
        yield from (f"{name}:{rng.randrange(10**9)}" for name in names)


def call_of(key):
    """The call that a key stands for, or None if its operator has no sample for the dtype."""
    name, rng = key.partition(":")[0], random.Random(key)
    torch.manual_seed(rng.randrange(2**32))
    drawn = OPERATORS[name][0](rng) if name in OPERATORS else _sample(_infos()[name], rng)
    if drawn is None:
        return None
    function, args, kwargs = drawn
    leaves, tree = pytree.tree_flatten((tuple(args), kwargs))
    places = [n for n, x in enumerate(leaves) if isinstance(x, torch.Tensor | Kept)]
    is_trained = rng.random() < 0.35
    # Eager's kernel reads its weights as if they were contiguous, which `F.group_norm` sees to.
    is_strided = name != "native_group_norm"
    operands = [Operand.of(leaves[n], rng, is_trained, is_strided) for n in places]

    def filled(values):
        given = dict(zip(places, values, strict=True))
        return tree.unflatten([given.get(n, x) for n, x in enumerate(leaves)])

    def applied(*tensors):
        args, kwargs = filled(tensors)
        return [x for x in pytree.tree_leaves(function(*args, **kwargs)) if torch.is_tensor(x)]

    return Call(name, applied, operands, repr(filled(operands)))


@functools.cache
def _infos():
    from torch.testing._internal.common_methods_invocations import op_db  # which takes seconds

    return {x.full_name: x for x in op_db if not _LEFT_OUT.fullmatch(x.full_name)}


def _sample(info, rng):
    if not (dtypes := [x for x in DTYPES if x in info.supported_dtypes("cpu")]):
        return None
    # `info.sample_inputs` gives the same, but first searches the stack, which is slow.
    made = info.sample_inputs_func(info, "cpu", rng.choice(dtypes), False)
    samples = list(itertools.islice(made, 200))
    if not samples:
        return None
    sample = rng.choice(samples)
    leaves = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
    tensors = [x for x in leaves if torch.is_tensor(x)]
    if any(x.layout != torch.strided or x.is_complex() or x.numel() > _LARGEST for x in tensors):
        return None

    def kept(x):
        """After the first, integers are mostly indices and counts, which cannot be just any."""
        is_index = x.dtype in (torch.int32, torch.int64) and "Ufunc" not in type(info).__name__
        return Kept(x) if is_index else x

    args, kwargs = pytree.tree_map_only(torch.Tensor, kept, (sample.args, sample.kwargs))
    return functools.partial(_unseeded, info.op), (sample.input, *args), kwargs


def _unseeded(op, *args, **kwargs):
    """An OpInfo may seed the generator, which a trace cannot hold. The trial seeds it instead."""
    with mock.patch("torch.manual_seed"):
        return op(*args, **kwargs)
