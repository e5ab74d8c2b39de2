"""Turns the LLVM implementation of an intrinsic into a function that takes pointers to its tiles.

Each is a module of its own, so that a user's names and attributes cannot clash with a kernel's.
`machine` links it in, and LLVM then inlines it and keeps the tiles in registers.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod
from typing import TypeGuard

import llvmlite.binding as llvm

from loopwright.codegen.llvm import trials
from loopwright.codegen.llvm.builder import Builder, Value, type_of, vector_of
from loopwright.codegen.llvm.machine import DECLARED
from loopwright.errors import LoopwrightError
from loopwright.ir.limits import MAX_VECTOR_TILE
from loopwright.ir.stmt import Routine
from loopwright.ir.tensor import Tensor
from loopwright.runtime.externs import find
from loopwright.schedule.intrinsics.catalog import is_built_in
from loopwright.schedule.intrinsics.intrinsic import LLVM_INTRINSIC, Intrinsic, shape_of

# Clang writes these on each function. The kernel's target decides instead.
_OWN_TARGET = re.compile(r'"(target-cpu|target-features|tune-cpu)"="[^"]*"')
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
    code = intrinsic.implementation
    assert isinstance(code, str)
    text = (_calling if LLVM_INTRINSIC.fullmatch(code) else _including)(intrinsic, code)
    head = " ".join((DECLARED, intrinsic.name, *intrinsic.features))
    return text if is_built_in(intrinsic) else f"{head}\n{text}"


def _calling(intrinsic: Intrinsic, name: str) -> str:
    """Returns a module that calls an LLVM intrinsic."""
    _require_small(intrinsic)
    # Only LLVM knows whether it takes the total, as vpdpbusd does and pmaddwd does not.
    for params in _on_vectors(intrinsic):
        if not _fault(intrinsic, text := _wrapper(intrinsic, f"@{name}", params)):
            return text
    expected = " or ".join(_type(intrinsic, x) for x in _on_vectors(intrinsic))
    raise LoopwrightError(
        f"{intrinsic.name}: LLVM has no {name} of the type {expected}.\n"
        "  To convert types or add operands, call it from a function in LLVM IR."
    )


def _including(intrinsic: Intrinsic, code: str) -> str:
    """Returns a module that holds the functions of `code`, and calls the public one."""
    code = _OWN_TARGET.sub('"no-target"', code).replace(" fastcc ", " ")
    if fault := _fault(intrinsic, code):
        raise LoopwrightError(f"{intrinsic.name}: its LLVM IR is not valid: {fault}")
    module = llvm.parse_assembly(code, llvm.create_context())
    defined = [x for x in module.functions if not x.is_declaration]
    public = [x for x in defined if x.linkage == llvm.Linkage.external]
    if len(public) != 1:
        raise LoopwrightError(
            f"{intrinsic.name}: its LLVM IR must define one function that is not internal, and it "
            f"defines {len(public)}."
        )
    found = str(public[0].global_value_type)
    public[0].name = _ENTRY
    for value in (*module.functions, *module.global_variables):
        if value.name.startswith("llvm."):
            continue
        if value.is_declaration:
            _require_known(intrinsic, value.name)
        else:
            value.linkage = "internal"
    signatures = [*_on_vectors(intrinsic), ["ptr"] * len(intrinsic.tiles)]
    for params in (x for x in signatures if _type(intrinsic, x) == found):
        if params[:1] != ["ptr"]:
            _require_small(intrinsic)
        return f"{module}\n{_wrapper(intrinsic, f'@{_ENTRY}', params)}"
    raise LoopwrightError(
        f"{intrinsic.name}: its function has the type {found}, which does not fit its definition."
        f"\n  It must be {' or '.join(_type(intrinsic, x) for x in signatures)}."
    )


def _on_vectors(intrinsic: Intrinsic) -> list[list[str]]:
    """Returns the parameter lists that it may have. A sum's running total can be added outside."""
    tiles = list(map(_vector, intrinsic.tiles))
    is_sum = (node := intrinsic.definition.reduction) is None or node.combiner.is_sum
    return [*[tiles] * intrinsic.accumulates, *[tiles[1:]] * is_sum]


def _type(intrinsic: Intrinsic, params: Sequence[str]) -> str:
    result = "void" if params[:1] == ["ptr"] else _vector(intrinsic.output)
    return f"{result} ({', '.join(params)})"


def _wrapper(intrinsic: Intrinsic, callee: str, params: Sequence[str]) -> str:
    pointers = [Value("ptr", f"%tile{n}") for n in range(len(intrinsic.tiles))]
    b = Builder(f"linkonce_odr hidden void {symbol_of(intrinsic)}", pointers, "alwaysinline")

    def load(tile: Tensor, pointer: Value) -> Value:
        return b.value(_vector(tile), f"load {_vector(tile)}, {pointer}, align {tile.type.bytes}")

    call = partial(b.call, inline=is_built_in(intrinsic))  # LLVM judges a user's function itself
    if params[:1] == ["ptr"]:
        call("void", callee, *pointers)
    else:
        output, values = intrinsic.output, list(map(load, intrinsic.tiles, pointers))
        result = call(values[0].type, callee, *values[len(values) - len(params) :])
        if intrinsic.accumulates and len(params) < len(values):
            result = b.binary("fadd" if output.type.is_float else "add", values[0], result)
        b.do(f"store {result}, {pointers[0]}, align {output.type.bytes}")
    return b.finish().replace(" #0 ", " nounwind ", 1)


def _vector(tile: Tensor) -> str:
    """Returns the type that holds a whole tile. A bool is a byte, as it is in memory."""
    scalar = "i8" if tile.dtype == "bool" else _HALVES.get(tile.dtype) or type_of(tile.type)
    return vector_of(scalar, prod(shape_of(tile)))


def _fault(intrinsic: Intrinsic, text: str) -> str | None:
    """Returns why `text` is not a valid module, or None."""
    if not is_built_in(intrinsic):
        return trials.failure(text)
    try:
        llvm.parse_assembly(text, llvm.create_context()).verify()
    except RuntimeError as error:
        return str(error)
    return None


def _require_small(intrinsic: Intrinsic) -> None:
    for tile in intrinsic.tiles:
        if (size := prod(shape_of(tile))) > MAX_VECTOR_TILE:
            raise LoopwrightError(
                f"{intrinsic.name}: {tile.name} has {size:,} elements, and one vector holds at "
                f"most {MAX_VECTOR_TILE:,}.\n  Write a function that takes pointers."
            )


def _require_known(intrinsic: Intrinsic, symbol: str) -> None:
    try:
        find(symbol, "")
    except LoopwrightError:
        raise LoopwrightError(
            f"{intrinsic.name}: its LLVM IR uses @{symbol}, which is neither defined there nor in "
            "the C library."
        ) from None
