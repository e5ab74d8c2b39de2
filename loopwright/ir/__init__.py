"""The intermediate representation: expressions, tensors and loops, and the tools that read them.

This module exports what a pass of your own needs. `expr`, `tensor` and `stmt` define the nodes.
`linear`, `scope` and `simplify` reason about indices. `reference` and `interpreter` run a program
without compiling it, to check the compiler.
"""

from loopwright.ir.expr import (
    Apply,
    Axis,
    Bitcast,
    Broadcast,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Op,
    Ramp,
    Select,
    Shuffle,
    Var,
)
from loopwright.ir.parser import parse
from loopwright.ir.program import Program
from loopwright.ir.stmt import (
    Allocation,
    Barrier,
    Block,
    Buffer,
    For,
    Function,
    If,
    Instruction,
    Invoke,
    LoopKind,
    Memory,
    Prefetch,
    Role,
    Section,
    Stmt,
    Store,
)
from loopwright.ir.tensor import Operation, Tensor
from loopwright.ir.visit import map_expressions, map_parts, nodes, rewrite, statements, substitute

__all__ = [
    "Allocation",
    "Apply",
    "Axis",
    "Barrier",
    "Bitcast",
    "Block",
    "Broadcast",
    "Buffer",
    "Call",
    "Cast",
    "Const",
    "Expr",
    "For",
    "Function",
    "If",
    "Instruction",
    "Invoke",
    "Load",
    "LoopKind",
    "Memory",
    "Op",
    "Operation",
    "Prefetch",
    "Program",
    "Ramp",
    "Role",
    "Section",
    "Select",
    "Shuffle",
    "Stmt",
    "Store",
    "Tensor",
    "Var",
    "map_expressions",
    "map_parts",
    "nodes",
    "parse",
    "rewrite",
    "statements",
    "substitute",
]
