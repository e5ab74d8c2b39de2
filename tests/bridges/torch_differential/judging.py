"""What counts as the same answer. The standard depends on how much rounding a graph does.

exact        It only moves, compares and picks. Each element must be eager's.
rounded      It has one elementwise operator that rounds. Each element must be within `_ULPS` of
             eager's, or of what eager gives in float64.
conditioned  It has more, so that terms may cancel. An element may also be off by `_ULPS` of 1, or
             (in float32 at least) of the largest operand or result. To that is added `_MARGIN`
             times what eager's own moves by when each operand moves by an ulp or two.

NaN matches only NaN, and an infinity only itself. The sign of a zero counts in the first two,
unless it comes from a maximum or a minimum, where eager's vector and scalar loops disagree.
"""

import re
from typing import NamedTuple

import torch

from tests.bridges.torch_differential.quirks import quirks_of

_ULPS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 8, torch.float64: 8}
_MARGIN, _NUDGES = 4, 12

_EXACT = re.compile(
    r"alias|clone|copy|lift_fresh_copy|_to_copy|convert_element_type|full.*|scalar_tensor|.*empty.*"
    r"|.*view|.*squeeze|expand|permute|select.*|slice.*|split.*|diagonal|unfold|as_strided|cat|flip"
    r"|repeat|.*_pad(_nd|\dd)|embedding|index|_unsafe_index|index_select|gather|where|is.*|eq|ne|lt"
    r"|le|gt|ge|bitwise.*|logical.*|__.shift__|abs|neg|sign|ceil|floor|round|trunc|any|arg.*"
    r"|.?(max|min)(imum)?|.*max_pool\dd(_with_indices)?|clamp|hardtanh|relu"
)
_PICKS = re.compile(r".*(max|min).*|clamp|hardtanh|relu")
_COMBINES = re.compile(
    r".*(sum|prod|mean|var|norm|softmax|mm|attention|backward|avg_pool|scatter_).*|mv|dot"
    r"|convolution|index_put|scatter|_transformer.*"
)


class Standard(NamedTuple):
    name: str
    has_signed_zeros: bool
    takes_extremes: bool  # whether a sum overflows depends on its order, which is free
    quirks: list
    gradients: int  # how many of the last results are gradients

    @staticmethod
    def of(function, converted, fallbacks, gradients):
        names = [x.split(".")[1] for x in converted]
        rounding = [x for x in names if not _EXACT.fullmatch(x)]
        combines = any(map(_COMBINES.fullmatch, rounding)) or bool(fallbacks)
        quirks = quirks_of([function, *names])
        if combines or len(rounding) > 1:
            return Standard("conditioned", False, False, quirks, gradients)
        if rounding == ["gelu"]:  # whose 1 + erf(x) cancels, in eager's kernel too
            return Standard("conditioned", False, True, quirks, gradients)
        name = "rounded" if rounding else "exact"
        return Standard(name, not any(map(_PICKS.match, names)), True, quirks, gradients)

    def difference(self, eager, values, got):
        """How `got` differs from `eager(values)`, in words, or None if it does not."""
        wanted = eager(values)
        if isinstance(got, Exception) or isinstance(wanted, Exception):
            is_same = isinstance(got, Exception) and isinstance(wanted, Exception)
            return None if is_same else f"got {_brief(got)}, wanted {_brief(wanted)}"
        if _brief(got) != _brief(wanted):
            return f"got {_brief(got)}, wanted {_brief(wanted)}"
        bad = [~self._is_close(*pair) for pair in zip(got, wanted, strict=True)]
        if self.name != "exact" and any(x.any() for x in bad):
            bad = self._still_bad(eager, values, got, wanted, bad)
        for n, is_bad in enumerate(bad):
            if is_bad.any():
                at = tuple(is_bad.nonzero()[0].tolist())
                given = [
                    x[at].item() for x in wanted[:n] + wanted[n + 1 :] if x.shape == is_bad.shape
                ]
                return (
                    f"result {n} has {got[n][at].item()} for {wanted[n][at].item()} at {at}, "
                    f"beside {given[:5]}. {is_bad.sum()} of {is_bad.numel()} fail as {self.name}."
                )
        return None

    def _still_bad(self, eager, values, got, wanted, bad):
        """Eager rounds too, so other runs of it say what else is right."""
        doubles = [x.double() if x.is_floating_point() else x for x in values]
        others = [eager(doubles)]
        with torch.backends.mkldnn.flags(enabled=False):  # which skips the zeros of padding
            others.append(eager(values))
        if self.name == "conditioned":
            generator = torch.Generator().manual_seed(0)
            others += [eager([_nudged(x, generator) for x in values]) for _ in range(_NUDGES)]
        others = [x for x in others if not isinstance(x, Exception) and len(x) == len(got)]
        for n, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
            rivals = [x[n].to(ours.dtype) for x in others if x[n].shape == ours.shape]
            slack = 0
            if self.name == "conditioned" and ours.is_floating_point():
                moves = [_sizes(x.double() - theirs.double()) for x in (theirs, *rivals)]
                ulps = _ULPS[torch.float32] * min(
                    torch.finfo(x).eps for x in (ours.dtype, torch.float32)
                )
                slack = _MARGIN * torch.stack(moves).amax(0) + ulps * _largest([theirs, *values])
            for rival in (theirs, *rivals):
                bad[n] &= ~self._is_close(ours, rival, slack)
            for quirk in self.quirks:
                applies = n >= len(got) - self.gradients or not quirk.is_of_gradients
                if applies and (excused := bad[n] & quirk.excuses(ours, theirs)).any():
                    bad[n] &= ~(excused & quirk.at(*values))
        return bad

    def _is_close(self, got, wanted, slack=0):
        if not got.is_floating_point():
            return (got == wanted) | ((got != got) & (wanted != wanted))
        info, a, b = torch.finfo(got.dtype), got.double(), wanted.double()
        floor = 1 if self.name == "conditioned" else info.tiny
        allowed = _ULPS[got.dtype] * info.eps * (b.abs() + floor) * (self.name != "exact") + slack
        is_close = (a == b) | (a.isnan() & b.isnan()) | (((a - b).abs() <= allowed) & b.isfinite())
        is_flipped = (a == 0) & (b == 0) & (a.signbit() != b.signbit())
        return is_close & ~(is_flipped & self.has_signed_zeros)


def _sizes(x):
    return x.double().abs().nan_to_num(0, 0)


def _largest(tensors):
    return max((_sizes(x).max() for x in tensors if x.numel() and x.is_floating_point()), default=0)


def _nudged(x, generator):
    if not x.is_floating_point():
        return x
    steps = torch.randint(-2, 3, x.shape, generator=generator, dtype=torch.float64)
    return (x.double() * (1 + steps * torch.finfo(x.dtype).eps)).to(x.dtype)


def _brief(results):
    if isinstance(results, Exception):
        return f"{type(results).__name__}: {' '.join(str(results).split())[:300]}"
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in results)
