"""Implements `in_place=`, which gives an output the array of an input.

The two buffers become one before any pass runs. So the passes and LLVM see every dependence, and
the arguments of a kernel still never overlap.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from loopwright.driver.hazards import is_copy, may_read_overwritten
from loopwright.dtypes import INDEX
from loopwright.errors import LoopwrightError
from loopwright.ir import Allocation, Block, Buffer, For, LoopKind, Section, Stmt, Store, Tensor
from loopwright.ir.expr import Load, Var, are_same
from loopwright.ir.program import Argument
from loopwright.ir.scope import Scope
from loopwright.ir.stmt import NOTHING, block
from loopwright.ir.tensor import Extern, Loops, Placeholder
from loopwright.ir.visit import map_accesses, map_parts, redirect, sources_read, statements
from loopwright.passes.simplify import simplify
from loopwright.schedule import Lowered
from loopwright.schedule.lowering.kernels import filling_kernel

InPlace: TypeAlias = Mapping[Tensor, Tensor]
Places: TypeAlias = tuple[tuple[int, int], ...]
"""The positions of each output and its input, among the arguments of one function."""


def places(in_place: InPlace | None, functions: Sequence[Sequence[Argument]]) -> list[Places]:
    """Checks `in_place`, and finds its pairs in the argument list of each function."""
    if in_place is None:
        return [()] * len(functions)
    if not isinstance(in_place, Mapping):
        raise LoopwrightError(f"in_place must be a dict from outputs to inputs, got {in_place!r}.")
    positions = [{x: n for n, x in enumerate(args) if isinstance(x, Tensor)} for args in functions]
    for new, old in in_place.items():
        _require_alike(new, old)
        if not any(new in own and old in own for own in positions):
            raise LoopwrightError(
                f"in_place needs both {new.name} and {old.name} in the argument list of a "
                "schedule or a program."
            )
    found = [
        tuple((own[new], own[old]) for new, old in in_place.items() if new in own and old in own)
        for own in positions
    ]
    for args, pairs in zip(functions, found, strict=True):
        if twice := [old for _, old in pairs if sum(x == old for _, x in pairs) > 1]:
            raise LoopwrightError(f"in_place gives {args[twice[0]].name} to two outputs.")
    return found


def _require_alike(new: object, old: object) -> None:
    is_output = isinstance(new, Tensor) and isinstance(new.op, Loops | Extern)
    if not (is_output and isinstance(old, Tensor) and isinstance(old.op, Placeholder)):
        raise LoopwrightError(
            f"in_place maps each output to the placeholder it overwrites, got {new!r}: {old!r}."
        )
    assert isinstance(new, Tensor)
    if new.type is not old.type or not are_same(new.extents, old.extents):
        raise LoopwrightError(f"{new!r} cannot overwrite {old!r}: it needs that shape and dtype.")


def updating(lowered: Lowered, pairs: Places) -> Lowered:
    """Returns a function with the same results, which writes each output over its input."""
    if not pairs or lowered.unwritten:  # `build` refuses the latter
        return lowered
    function = lowered.kernel
    buffers = {n: x for n, x in enumerate(function.params) if isinstance(x, Buffer)}
    inputs = {buffers[new]: buffers[old] for new, old in pairs}
    body, scope = function.body, Scope.of_shapes(function.buffers)
    if any(may_read_overwritten(body, old, new, scope) for new, old in inputs.items()):
        body = _reading_first(body)
    unsafe = {new for new, old in inputs.items() if may_read_overwritten(body, old, new, scope)}
    for new, old in inputs.items():
        body = _reading_a_copy(body, old) if new in unsafe else _without_copies(body, old, new)
    kernel = replace(
        function,
        params=tuple(x for x in function.params if not (isinstance(x, Buffer) and x in inputs)),
        outputs=tuple(inputs.get(x, x) for x in function.outputs),
        body=map_accesses(body, redirect({**inputs})),  # type: ignore[dict-item]
    )
    return replace(lowered, kernel=simplify(kernel), updated=tuple(inputs.values()))


def _reading_first(stmt: Stmt) -> Stmt:
    """Makes a stage with several outputs compute all their values before it stores any."""
    stores = [x for x in stmt.body if isinstance(x, Store)] if isinstance(stmt, Block) else []
    if not isinstance(stmt, Block) or not 1 < len(stores) == len(stmt.body):
        return map_parts(stmt, _reading_first)
    if not sources_read(stmt).isdisjoint(x.target for x in stores):
        return stmt
    held = {x: Buffer(f"{x.target.name}.new", x.target.type, ()) for x in stores}
    computed = (Store(held[x], (), x.value) for x in stores)
    stored = (replace(x, value=Load(held[x], ())) for x in stores)
    return block([*computed, *stored], [*stmt.allocations, *map(Allocation, held.values())])


def _without_copies(stmt: Stmt, old: Buffer, new: Buffer) -> Stmt:
    """Drops `new[i] = old[i]`, with which a scatter starts."""
    if is_copy(stmt, old, new):
        return NOTHING
    return map_parts(stmt, lambda child: _without_copies(child, old, new))


def _reading_a_copy(body: Stmt, old: Buffer) -> Stmt:
    saved = Buffer(f"{old.name}.old", old.type, old.extents)
    extents = {Var(INDEX, f"ax{n}"): extent for n, extent in enumerate(old.extents)}
    copy: Stmt = Store(saved, tuple(extents), Load(old, tuple(extents)))
    if any(isinstance(x, Section) for x in statements(body)):
        copy = filling_kernel(copy, extents)
    else:
        for n, (var, extent) in enumerate(reversed(extents.items())):
            copy = For(var, extent, LoopKind.SERIAL if n else LoopKind.VECTORIZED, copy)
    return block([copy, map_accesses(body, redirect({old: saved}))], [Allocation(saved)])
