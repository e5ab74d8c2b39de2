"""Traverses and rewrites expressions and statements.

A walk over an expression visits a shared node once, and works at any depth.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from loopwright.dtypes import INDEX
from loopwright.ir.dag import postorder
from loopwright.ir.expr import (
    TRANSCENDENTALS,
    Apply,
    Cast,
    Combiner,
    Const,
    Expr,
    Load,
    Op,
    Reduce,
    Select,
    Source,
    Var,
)
from loopwright.ir.stmt import (
    NOTHING,
    Barrier,
    Block,
    Buffer,
    For,
    If,
    Instruction,
    Invoke,
    Prefetch,
    Section,
    Stmt,
    Store,
    block,
    branch,
    section,
)

_operands, _reads = operator.attrgetter("operands"), operator.attrgetter("reads")


def nodes(*roots: Expr) -> Iterator[Expr]:
    """Yields each subexpression once, operands first."""
    return postorder(roots, _operands)


def loads(*roots: Expr) -> Iterator[Load]:
    """Yields each load once. A load in an index comes before the load that it indexes."""
    reading = postorder(filter(_reads, roots), lambda node: filter(_reads, node.operands))
    return (node for node in reading if isinstance(node, Load))


def is_check(node: Expr) -> bool:
    """Whether `node` is `checked(i, n)`, and so can fail the call."""
    return isinstance(node, Apply) and node.op is Op.CHECKED


def is_division(node: Expr) -> bool:
    """Whether `node` is the quotient or the remainder of an index by a positive constant."""
    match node:
        case Apply(Op.FLOORDIV | Op.MOD, (_, Const(_, int(divisor)))):
            return node.type is INDEX and divisor > 0
    return False


def is_slow(node: Expr) -> bool:
    """Whether `node` is a long chain of instructions: a math function, or a saturating cast."""
    if isinstance(node, Cast):
        return (
            node.value.type.is_float and node.type.kind in ("int", "uint") and node.type.bits < 32
        )
    return isinstance(node, Apply) and node.op in TRANSCENDENTALS


def unconditional(*roots: Expr) -> Iterator[Expr]:
    """Yields the subexpressions that are always evaluated: those outside a select's branches."""
    return postorder(roots, lambda node: node.operands[: 1 if isinstance(node, Select) else None])


def extents_indexed_by(var: Var, found: Iterable[Expr]) -> list[Expr]:
    """Returns the extent of each dimension that a load in `found` indexes with just `var`."""
    elements = (node for node in found if isinstance(node, Load))
    pairs = (pair for x in elements for pair in zip(x.indices, x.source.extents, strict=True))
    return [extent for index, extent in pairs if index is var]


def rebuild(node: Expr, operands: list[Expr]) -> Expr:
    """Returns `node.with_operands(operands)`, with a shortcut for unchanged operands."""
    return node if all(map(operator.is_, operands, node.operands)) else node.with_operands(operands)


def rewrite(
    root: Expr, rule: Callable[[Expr], Expr], within: Callable[[Expr], object] = lambda _: True
) -> Expr:
    """Applies `rule` to each node, leaves first. It skips a subtree for which `within` is false."""
    if not within(root):
        return root
    done: dict[Expr, Expr] = {}
    pending = [root]
    while pending:  # `postorder`, written out, since every pass spends its time here
        node, operands = pending[-1], []
        for operand in node.operands:
            if (new := done.get(operand)) is None and within(operand):
                pending.append(operand)
                break
            operands.append(operand if new is None else new)
        else:
            done[node] = rule(rebuild(pending.pop(), operands))
    return done[root]


def rewrite_loads(root: Expr, rule: Callable[[Load], Expr]) -> Expr:
    """Replaces each load by what `rule` gives for it, those in indices first."""
    return rewrite(root, lambda e: rule(e) if isinstance(e, Load) else e, _reads)


def replace_nodes(root: Expr, new: Mapping[Any, Expr]) -> Expr:
    """Replaces each subexpression that is a key of `new`, leaves first."""
    return rewrite(root, lambda node: new.get(node, node))


def with_totals(root: Expr, totals: Sequence[Expr]) -> Expr:
    """Replaces result n of the one reduction in `root` by `totals[n]`."""
    return rewrite(root, lambda node: totals[node.index] if isinstance(node, Reduce) else node)


def redirect(sources: Mapping[Source, Source]) -> Callable[[Load], Load]:
    """Returns a rule that makes a load of x read the same element of `sources[x]`."""
    return lambda element: Load(sources.get(element.source, element.source), element.indices)


def substitute(root: Expr, values: Mapping[Any, Expr]) -> Expr:
    """Replaces each variable that is a key of `values`, all at once."""
    is_free = values.keys().isdisjoint
    return rewrite(
        root,
        lambda node: values.get(node, node) if isinstance(node, Var) else node,
        lambda node: not is_free(node.variables),
    )


def combine(combiner: Combiner, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
    """Applies a reduction's combiner to two tuples of values."""
    operands = dict(zip((*combiner.left, *combiner.right), (*left, *right), strict=True))
    return [substitute(result, operands) for result in combiner.results]


def children(stmt: Stmt) -> tuple[Stmt, ...]:
    """Returns the statements directly inside `stmt`."""
    match stmt:
        case For() | Section():
            return (stmt.body,)
        case If():
            return (stmt.then, stmt.otherwise)
        case Block():
            return stmt.body
    return ()


def expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """Returns the expressions of `stmt` itself, without those of the statements inside it."""
    match stmt:
        case Store():
            return (*stmt.indices, stmt.value)
        case Prefetch():
            return stmt.indices
        case Invoke():
            return stmt.args
        case Instruction():
            return (*stmt.places, *stmt.values)
        case For():
            return (stmt.extent,)
        case If():
            return (stmt.condition,)
    return ()


def statements(root: Stmt) -> Iterator[Stmt]:
    """Yields `root` and every statement inside it, in the order in which they print."""
    pending = [root]
    while pending:
        stmt = pending.pop()
        yield stmt
        pending += reversed(children(stmt))


def all_nodes(root: Stmt) -> Iterator[Expr]:
    """Yields each subexpression of each statement in `root`, once."""
    return nodes(*(expr for stmt in statements(root) for expr in expressions(stmt)))


def statements_in_loops(
    root: Stmt, loops: tuple[For, ...] = ()
) -> Iterator[tuple[Stmt, tuple[For, ...]]]:
    """Yields each statement in `root`, with its enclosing loops, outermost first."""
    pending = [(root, loops)]
    while pending:
        stmt, around = pending.pop()
        yield stmt, around
        inside = (*around, stmt) if isinstance(stmt, For) else around
        pending += ((child, inside) for child in reversed(children(stmt)))


def map_parts(
    stmt: Stmt, on_stmt: Callable[[Stmt], Stmt], on_expr: Callable[[Expr], Expr] = lambda e: e
) -> Stmt:
    """Rebuilds `stmt`, applying `on_stmt` to its children and `on_expr` to its own expressions."""
    match stmt:
        case Store(target, indices, value):
            return Store(target, tuple(map(on_expr, indices)), on_expr(value))
        case Prefetch(target, indices):
            return Prefetch(target, tuple(map(on_expr, indices)))
        case Invoke(routine, args):
            return Invoke(routine, tuple(map(on_expr, args)))
        case Instruction(name, options, places, values):
            moved: Any = tuple(map(on_expr, places))
            return Instruction(name, options, moved, tuple(map(on_expr, values)))
        case For(var, extent, kind, body):
            body = on_stmt(body)
            return NOTHING if body is NOTHING else For(var, on_expr(extent), kind, body)
        case If(condition, then, otherwise):
            return branch(on_expr(condition), on_stmt(then), on_stmt(otherwise))
        case Block(body, allocations):
            return block([on_stmt(child) for child in body], allocations)
        case Section(role, body):
            return section(role, on_stmt(body))
        case Barrier():
            return stmt
    raise TypeError(stmt)


def map_expressions(stmt: Stmt, on_expr: Callable[[Expr], Expr]) -> Stmt:
    """Applies `on_expr` to every expression in `stmt` and in the statements inside it."""
    return map_parts(stmt, lambda child: map_expressions(child, on_expr), on_expr)


def map_accesses(stmt: Stmt, move: Callable[[Load], Load]) -> Stmt:
    """Moves every load, store and prefetch to the element that `move` gives for it."""
    stmt = map_parts(stmt, lambda s: map_accesses(s, move), lambda e: rewrite_loads(e, move))
    if not isinstance(stmt, Store | Prefetch):
        return stmt
    element = move(Load(stmt.target, stmt.indices))
    return replace(stmt, target=element.source, indices=element.indices)


def accesses(stmt: Stmt) -> Iterator[Load]:
    """Yields the elements that `stmt` itself loads or stores, each as a `Load`."""
    yield from loads(*expressions(stmt))
    if isinstance(stmt, Store):
        yield Load(stmt.target, stmt.indices)


def sources_read(root: Stmt) -> set[Source]:
    return {node.source for node in all_nodes(root) if isinstance(node, Load)}


def sources_written(root: Stmt) -> set[Source]:
    return {element.source for element in elements_written(root)}


def elements_written(root: Stmt) -> Iterator[Load]:
    """Yields the element of each store in `root`, and the first of each tile that is written."""
    for stmt in statements(root):
        if isinstance(stmt, Store | Invoke):
            yield stmt.tiles[0] if isinstance(stmt, Invoke) else Load(stmt.target, stmt.indices)
        elif isinstance(stmt, Instruction):
            yield from stmt.places[:1]


def invocations(root: Stmt) -> list[Invoke]:
    return [stmt for stmt in statements(root) if isinstance(stmt, Invoke)]


def allocated(root: Stmt) -> list[Buffer]:
    """Returns the buffers that `root` allocates, each once, in the order in which they print."""
    blocks = (stmt for stmt in statements(root) if isinstance(stmt, Block))
    return list(dict.fromkeys(x.buffer for stmt in blocks for x in stmt.allocations))


def map_buffers(
    stmt: Stmt, buffers: Mapping[Source, Buffer], move: Callable[[Load], tuple[Expr, ...]]
) -> Stmt:
    """Replaces buffers that `stmt` allocates. `move` gives the new indices of each access."""

    def reallocate(stmt: Stmt) -> Stmt:
        stmt = map_parts(stmt, reallocate)
        if not isinstance(stmt, Block):
            return stmt
        given = (replace(x, buffer=buffers.get(x.buffer, x.buffer)) for x in stmt.allocations)
        return block(stmt.body, given)

    def moved(element: Load) -> Load:
        is_new = element.source in buffers
        return Load(buffers[element.source], move(element)) if is_new else element

    return reallocate(map_accesses(stmt, moved)) if buffers else stmt
