"""Turns the LLVM implementation of an intrinsic into a function that takes pointers to its tiles.

Each is a module of its own, so that a user's names and attributes cannot clash with a kernel's.
`machine` links it in, and LLVM then inlines it and keeps the tiles in registers.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, TypeGuard

import llvmlite.binding as llvm

from loopwright.codegen.llvm.builder import Builder, Value, type_of, vector_of
from loopwright.errors import LoopwrightError
from loopwright.ir.stmt import Routine
from loopwright.ir.tensor import Tensor
from loopwright.schedule.intrinsics.intrinsic import Intrinsic, shape_of

_LLVM_INTRINSIC = re.compile(r"llvm(\.\w+)+", re.ASCII)
_HALVES = {"float16": "half", "bfloat16": "bfloat"}
_ENTRY = "loopwright_implementation"


def is_in_llvm(routine: Routine) -> TypeGuard[Intrinsic]:
    return isinstance(routine.implementation, str)


@lru_cache(256)
def symbol_of(intrinsic: Intrinsic) -> str:
    """Returns the name of the function that `module_of` defines."""
    identity = ascii(
        (intrinsic.implementation, *map(_vector, intrinsic.tiles), intrinsic.accumulates)
    )
    return f"@loopwright_intrinsic_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def declaration(intrinsic: Intrinsic) -> str:
    return f"declare void {symbol_of(intrinsic)}({', '.join(['ptr'] * len(intrinsic.tiles))})"


@lru_cache(256)
def module_of(intrinsic: Intrinsic) -> str:
    """Returns a module that defines `void symbol(ptr output, ptr input, ...)`."""
    code, tiles = intrinsic.implementation, list(map(_vector, intrinsic.tiles))
    assert isinstance(code, str)
    with_total = [tiles] * intrinsic.accumulates
    is_sum = (node := intrinsic.definition.reduction) is None or node.combiner.is_sum
    signatures = [*with_total, *[tiles[1:]] * is_sum]
    expected = " or ".join(f"{tiles[0]} ({', '.join(x)})" for x in signatures)
    if _LLVM_INTRINSIC.fullmatch(code):
        # Only LLVM knows whether it takes the total, as vpdpbusd does and pmaddwd does not.
        wrappers = (_wrapper(intrinsic, f"@{code}", x) for x in signatures)
        if text := next(filter(_is_valid, wrappers), None):
            return text
        raise LoopwrightError(f"{intrinsic.name}: LLVM has no {code} of the type {expected}.")

    module = _parsed(intrinsic, code)
    defined = [x for x in module.functions if not x.is_declaration]
    public = [x for x in defined if x.linkage == llvm.Linkage.external]
    if len(public) != 1:
        raise LoopwrightError(
            f"{intrinsic.name}: its LLVM IR must define one function that is not internal, and it "
            f"defines {len(public)}."
        )
    found = str(public[0].global_value_type)
    public[0].name = _ENTRY
    for value in (*defined, *(x for x in module.global_variables if not x.is_declaration)):
        value.linkage = "internal"
    pointers = ["ptr"] * len(tiles)
    for result, params in (("void", pointers), *((tiles[0], x) for x in signatures)):
        if found == f"{result} ({', '.join(params)})":
            return f"{module}\n{_wrapper(intrinsic, f'@{_ENTRY}', params)}"
    raise LoopwrightError(
        f"{intrinsic.name}: its function has the type {found}, which does not fit its definition."
        f"\n  It must be {expected} or void ({', '.join(pointers)})."
    )


def _wrapper(intrinsic: Intrinsic, callee: str, params: Sequence[str]) -> str:
    pointers = [Value("ptr", f"%tile{n}") for n in range(len(intrinsic.tiles))]
    b = Builder(f"linkonce_odr hidden void {symbol_of(intrinsic)}", pointers, "alwaysinline")

    def load(tile: Tensor, pointer: Value) -> Value:
        return b.value(_vector(tile), f"load {_vector(tile)}, {pointer}, align {tile.type.bytes}")

    if params[:1] == ["ptr"]:
        b.call("void", callee, *pointers)
    else:
        output, values = intrinsic.output, list(map(load, intrinsic.tiles, pointers))
        result = b.call(values[0].type, callee, *values[len(values) - len(params) :])
        if intrinsic.accumulates and len(params) < len(values):
            result = b.binary("fadd" if output.type.is_float else "add", values[0], result)
        b.do(f"store {result}, {pointers[0]}, align {output.type.bytes}")
    return b.finish().replace(" #0 ", " nounwind ", 1)


def _vector(tile: Tensor) -> str:
    """Returns the type that holds a whole tile. A bool is a byte, as it is in memory."""
    scalar = "i8" if tile.dtype == "bool" else _HALVES.get(tile.dtype) or type_of(tile.type)
    return vector_of(scalar, prod(shape_of(tile)))


def _parsed(intrinsic: Intrinsic, text: str) -> Any:
    try:
        (module := llvm.parse_assembly(text, llvm.create_context())).verify()
    except RuntimeError as error:
        raise LoopwrightError(f"{intrinsic.name}: its LLVM IR is not valid: {error}") from None
    return module


def _is_valid(text: str) -> bool:
    try:
        llvm.parse_assembly(text, llvm.create_context()).verify()
    except RuntimeError:
        return False
    return True
