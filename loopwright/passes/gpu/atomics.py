"""Replaces each atomic section, such as `H[i] = H[i] + w`, by the GPU's instruction for it."""

from __future__ import annotations

from loopwright import ir
from loopwright.errors import ScheduleError
from loopwright.ir.stmt import Function, Stmt
from loopwright.passes.gpu.launches import has_role, map_kernels
from loopwright.target import Target


def select_atomics(function: Function, target: Target) -> Function:
    """Turns the store in each atomic section into an instruction."""

    def visit(stmt: Stmt, is_atomic: bool = False) -> Stmt:
        if has_role(stmt, ir.Role.ATOMIC):
            return visit(stmt.body, True)
        if is_atomic and isinstance(stmt, ir.Store):
            is_sum = isinstance(stmt.value, ir.Apply) and stmt.value.op is ir.Op.ADD
            if target.is_deterministic and is_sum and stmt.value.type.is_float:
                raise ScheduleError(
                    f'{stmt.target.name} adds floats atomically, and the target is "{target}".\n'
                    "  Use s.rfactor or s.shard in place of s.atomic."
                )
            return _instruction(stmt)
        return ir.map_parts(stmt, lambda child: visit(child, is_atomic))

    return map_kernels(function, visit)


def _instruction(store: ir.Store) -> Stmt:
    element = ir.Load(store.target, store.indices)
    match store.value:
        # `contain_checks` may have guarded the load, as it has the store.
        case ir.Apply(op, (old, value)) if element in (old, *old.operands[1:2]):
            return ir.Instruction(f"atomic_{op.name.lower()}", (), (element,), (value,))
    raise ScheduleError(f"`{store}` is not an update that can be atomic.")
