"""Where eager PyTorch's answer is an accident of its kernels, so that another is accepted too.

A draw that needs one of these is reported apart, and does not count as a case.
"""

import re
from collections.abc import Callable
from typing import NamedTuple


class Quirk(NamedTuple):
    reason: str
    operators: str  # matches the function that is called, or a converted operator
    excuses: Callable  # from our result and eager's to a mask
    is_of_gradients: bool = False
    at: Callable = lambda *_: True  # from the operands to where it holds


QUIRKS = [
    Quirk(
        "Eager multiplies out (x - mean) * scale, and takes means by Welford's updates. Either "
        "subtracts one infinity from another, so an infinite result may be NaN there.",
        r"_norm|var_mean|std_mean",
        lambda got, wanted: got.isinf() & wanted.isnan(),
    ),
    Quirk(
        "A backward kernel and its decomposition factor their sums differently, so what is "
        "infinite in one may be NaN in the other.",
        r"",
        lambda got, wanted: ~got.isfinite() & ~wanted.isfinite() & (got.isnan() | wanted.isnan()),
        is_of_gradients=True,
    ),
    Quirk(
        "At NaN, a piecewise function takes one piece in eager's vector loop, and another in the "
        "loop after it. So its slope depends on the element's place.",
        r"hardswish|hardtanh|relu6|shrink|\b[sc]?elu",
        lambda got, wanted: got.new_ones((), dtype=bool),
        is_of_gradients=True,
        at=lambda x, *_: x.isnan(),
    ),
    Quirk(
        "Eager's vector loop gives NaN for a remainder whose quotient is past the range of floats.",
        r"remainder|fmod",
        lambda got, wanted: got.isfinite() & wanted.isnan(),
        at=lambda x, y=1, *_: ((x / y).isinf() | (y / x).isinf()) & (x * y != 0),
    ),
    Quirk(
        "Eager's vector loop halves exp(x), which overflows a little before sinh and cosh do.",
        r"^(sinh|cosh)$",
        lambda got, wanted: wanted.isinf() & (got * 2 == wanted) & got.isfinite(),
    ),
    Quirk(
        "A backward pass multiplies by the zero weights of the hidden keys in each block that it "
        "reads. So how far a NaN spreads among them depends on the size of eager's blocks.",
        r"flash_attention_for_cpu_backward",
        lambda got, wanted: got.isnan() != wanted.isnan(),
        is_of_gradients=True,
        at=lambda q, k, v, *_: q.shape[-2] > 32 and not all(x.isfinite().all() for x in (q, k, v)),
    ),
    Quirk(
        "With one key, the gradients of queries and keys are only what rounding leaves of a zero.",
        r"flash_attention_for_cpu_backward",
        lambda got, wanted: (wanted == 0) & (got.abs() <= 4 * wanted.abs().max()),
        is_of_gradients=True,
        at=lambda q, k, *_: k.shape[-2] == 1,
    ),
    Quirk(
        "In a row shorter than a vector, eager's maximum drops NaN. It then takes a query whose "
        "scores are NaN for one that sees no key, and gives zeros.",
        r"flash_attention",
        lambda got, wanted: got.isnan() & (wanted == 0),
    ),
]


def quirks_of(names):
    return [x for x in QUIRKS if any(re.search(x.operators, name) for name in names)]
