"""Emits loads and stores: scalar, contiguous, strided or scattered, with or without a mask."""

from __future__ import annotations

from typing import NamedTuple

from loopwright.codegen.llvm.builder import Builder, Value, constant, constants, i64, type_of
from loopwright.dtypes import BOOL, INDEX, DType, parse

_BYTE = parse("uint8")
_WIDEST_GAP = 4  # the largest stride that is loaded as whole vectors
_NARROWEST_MASKED = 4  # bytes; most CPUs load narrower lanes under a mask one by one
_GATHERED_BYTES = 64  # a narrower vector is gathered faster by one load for each lane


class Address(NamedTuple):
    """The elements of `buffer` at `offset`. With a `stride`, `offset` is the first lane's only."""

    buffer: Value
    offset: Value
    stride: int | None
    dtype: DType  # of the whole value, so it gives the number of lanes

    @property
    def stored(self) -> DType:
        return _in_memory(self.dtype)

    @property
    def element(self) -> str:
        return element_type(self.dtype)


def element_type(dtype: DType) -> str:
    return type_of(_in_memory(dtype.scalar))


def _in_memory(dtype: DType) -> DType:
    return _BYTE.vector(dtype.lanes) if dtype.scalar is BOOL else dtype


def load(b: Builder, at: Address, mask: Value | None, is_input: bool) -> Value:
    """Emits a load of the lanes in `mask`, or of all lanes. The others are zero.

    An input is loaded as invariant, which tells LLVM that it never changes. That is safe only
    because each kernel is optimised alone, and never together with the one that wrote its input.
    """
    value = _load(b, at, mask, ", !invariant.load !{}" if is_input else "")
    if at.stored is not at.dtype:
        return b.compare("icmp ne", value, constant(0, at.stored))
    return value


def load_volatile(b: Builder, at: Address) -> Value:
    """Emits a scalar load that LLVM cannot replace by an earlier one, held in a register."""
    pointer = b.offset(at.buffer, at.element, at.offset)
    return b.value(at.element, f"load volatile {at.element}, {pointer}, align {at.dtype.bytes}")


def _load(b: Builder, at: Address, mask: Value | None, notes: str) -> Value:
    result, lanes, alignment = type_of(at.stored), at.dtype.lanes, at.dtype.bytes
    if at.stride == -1:
        return _reverse(b, _load(b, _forwards(b, at), mask and _reverse(b, mask), notes))
    is_gather = lanes > 1 and at.stride is None
    can_mask = mask is None or at.dtype.bytes >= _NARROWEST_MASKED
    if at.stride is not None and 1 < at.stride <= min(_WIDEST_GAP, lanes) and can_mask:
        return _every_nth(b, at, at.stride, mask, notes)
    if mask is not None or (is_gather and lanes * at.dtype.bytes >= _GATHERED_BYTES):
        kind, pointers = _pointers(b, at, "load", "gather")
        zero = constant(0, at.stored)
        value = b.call(result, f"@llvm.masked.{kind}", pointers, mask or _all(lanes), zero)
        # LLVM 22 may fold the load into a masked multiply-add, and then unfold it without a mask.
        is_exposed = kind == "load" and at.element in ("float", "double")
        return b.call(result, "@llvm.arithmetic.fence", value) if is_exposed else value
    first = at.buffer if is_gather else b.offset(at.buffer, at.element, at.offset)
    if lanes == 1 or at.stride == 1:
        return b.value(result, f"load {result}, {first}, align {alignment}{notes}")
    vector = Value(result, "poison")
    for lane in range(lanes):
        pointer = b.offset(first, at.element, _lane_offset(b, at, lane))
        item = b.value(at.element, f"load {at.element}, {pointer}, align {alignment}{notes}")
        vector = b.value(result, f"insertelement {vector}, {item}, i32 {lane}")
    return vector


def _lane_offset(b: Builder, at: Address, lane: int) -> Value:
    if at.stride is not None:
        return i64(lane * at.stride)
    scalar = at.offset.type.rstrip(">").split()[-1]
    return b.value(scalar, f"extractelement {at.offset}, i32 {lane}")


def _every_nth(b: Builder, at: Address, stride: int, mask: Value | None, notes: str) -> Value:
    """Emits a strided load as whole vectors and shuffles. It reads nothing past the last lane."""
    lanes, last = at.dtype.lanes, (at.dtype.lanes - 1) * stride
    result = Value(type_of(at.stored), "poison")
    for start in (min(n, last - lanes + 1) for n in range(0, last + 1, lanes)):
        part = at._replace(offset=b.binary("add", at.offset, i64(start)), stride=1)
        places = (lane * stride - start for lane in range(lanes))
        picks = [lanes + x if 0 <= x < lanes else lane for lane, x in enumerate(places)]
        owners = (divmod(start + n, stride) for n in range(lanes))
        wanted = [lanes if is_gap else lane for lane, is_gap in owners]
        own = mask and b.shuffle(mask, constant(False, BOOL.vector(lanes)), wanted)
        result = b.shuffle(result, _load(b, part, own, notes), picks)
    return result


def store(b: Builder, at: Address, value: Value, mask: Value | None) -> None:
    """Emits a store of the lanes in `mask`, or of all lanes, in order."""
    lanes, alignment = at.dtype.lanes, at.dtype.bytes
    if value.type != type_of(at.stored):
        value = b.convert("zext", value, type_of(at.stored))
    if at.stride == -1:
        store(b, _forwards(b, at), _reverse(b, value), mask and _reverse(b, mask))
    elif mask is not None or (lanes > 1 and at.stride is None):
        kind, pointers = _pointers(b, at, "store", "scatter")
        b.call("void", f"@llvm.masked.{kind}", value, pointers, mask or _all(lanes))
    elif lanes == 1 or at.stride == 1:
        b.do(f"store {value}, {b.offset(at.buffer, at.element, at.offset)}, align {alignment}")
    else:
        assert at.stride is not None
        first = b.offset(at.buffer, at.element, at.offset)
        for lane in range(lanes):
            item = b.value(at.element, f"extractelement {value}, i32 {lane}")
            b.do(f"store {item}, {b.offset(first, at.element, i64(lane * at.stride))}")


def _pointers(b: Builder, at: Address, contiguous: str, scattered: str) -> tuple[str, Value]:
    """Returns the name of the masked intrinsic that suits `at`, and its pointer operand."""
    lanes, aligned = at.dtype.lanes, f" align {at.dtype.bytes}"
    base, offsets = at.buffer, at.offset
    if at.stride is not None:
        base = b.offset(at.buffer, at.element, at.offset)
        if at.stride == 1:
            return contiguous, Value("ptr" + aligned, base.name)
        offsets = constants([lane * at.stride for lane in range(lanes)], INDEX)
    pointers = b.offset(base, at.element, offsets)
    return scattered, Value(pointers.type + aligned, pointers.name)


def _forwards(b: Builder, at: Address) -> Address:
    return at._replace(offset=b.binary("sub", at.offset, i64(at.dtype.lanes - 1)), stride=1)


def _reverse(b: Builder, vector: Value) -> Value:
    return b.call(vector.type, "@llvm.vector.reverse", vector)


def _all(lanes: int) -> Value:
    return constant(True, BOOL.vector(lanes))
