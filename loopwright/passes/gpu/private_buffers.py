"""Shrinks a private buffer that threads divide among them to the elements of one thread.

`acc[threadIdx.x, j]` becomes `acc[0, j]`, provided that no thread reads another's element.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace

from loopwright.errors import ScheduleError
from loopwright.ir.expr import ONE, ZERO, Expr, Load, Source
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import proves
from loopwright.ir.stmt import Block, Buffer, For, If, LoopKind, Role, Stmt, Store
from loopwright.ir.visit import accesses, children, map_buffers
from loopwright.passes.gpu.launches import Launch, has_role

Divided = Mapping[Buffer, Set[LoopKind]]


def divided_buffers(kernel: Stmt) -> Divided:
    """Maps each private buffer that threads fill together to the thread axes that divide it."""
    found: dict[Buffer, set[LoopKind]] = defaultdict(set)

    def visit(stmt: Stmt, since: Mapping[Source, frozenset[LoopKind]]) -> None:
        match stmt:
            case Store(Buffer() as target) if since.get(target):
                found[target] |= since[target]
            case For(kind=kind) if kind.is_bound:
                since = {buffer: kinds | {kind} for buffer, kinds in since.items()}
            case Block(_, allocations):
                own = (x.buffer for x in allocations if not x.buffer.is_shared)
                since = {**since, **dict.fromkeys(own, frozenset())}
        for child in () if has_role(stmt, Role.ACROSS_THREADS) else children(stmt):
            visit(child, since)

    visit(kernel, {})
    return found


def keep_own_elements(body: Stmt, divided: Divided, launch: Launch) -> Stmt:
    """Shrinks each of the `divided` buffers in `body`, the code of one thread of `launch`."""
    uses: dict[Source, list[tuple[Load, Scope]]] = defaultdict(list)
    for element, where in _accesses(launch.around(body), Scope()) if divided else ():
        uses[element.source].append((element, where))

    dropped: dict[Source, set[int]] = {}
    narrowed: dict[Source, Buffer] = {}
    for buffer, kinds in divided.items():
        dropped[buffer] = _own_dimensions(buffer, kinds, uses[buffer], launch)
        extents = (ONE if n in dropped[buffer] else x for n, x in enumerate(buffer.extents))
        narrowed[buffer] = replace(buffer, extents=tuple(extents))

    def move(element: Load) -> tuple[Expr, ...]:
        dimensions = dropped[element.source]
        return tuple(ZERO if n in dimensions else x for n, x in enumerate(element.indices))

    return map_buffers(body, narrowed, move)


def _own_dimensions(
    buffer: Buffer, kinds: Set[LoopKind], uses: list[tuple[Load, Scope]], launch: Launch
) -> set[int]:
    """Returns the dimensions of `buffer` that the thread indexes, or refuses uses that differ."""
    along = {launch.variables[kind] for kind in kinds}
    owners = {n: i for x, _ in uses for n, i in enumerate(x.indices) if i.variables & along}
    is_plain = all(i.variables <= set(launch.variables.values()) for i in owners.values())
    same = (proves(scope, x.indices[n].equal(i)) for x, scope in uses for n, i in owners.items())
    if not (owners and is_plain and all(same)):
        raise ScheduleError(
            f"{buffer.name} is private to each thread, but its elements are computed along "
            f"{', '.join(sorted(kind.value for kind in kinds))}, and may be read by another.\n"
            '  Give it the scope "shared", or attach it inside the loops over threads.'
        )
    return set(owners)


def _accesses(stmt: Stmt, scope: Scope) -> Iterator[tuple[Load, Scope]]:
    yield from ((element, scope) for element in accesses(stmt))
    if isinstance(stmt, If):
        yield from _accesses(stmt.then, scope.assume(stmt.condition))
        yield from _accesses(stmt.otherwise, scope.assume(~stmt.condition))
        return
    inner = scope.loop(stmt.var, stmt.extent) if isinstance(stmt, For) else scope
    for child in children(stmt):
        yield from _accesses(child, inner)
