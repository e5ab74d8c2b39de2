"""The normal form of an index: a constant plus a sum of atoms with integer coefficients.

An atom is any index that is not itself such a sum: a variable, a floor division, a remainder, a
minimum or maximum, a product of two unknowns, a value read from data.
"""

from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter

from loopwright.dtypes import INDEX
from loopwright.ir.dag import postorder
from loopwright.ir.expr import Apply, Const, Expr, Op, Var, index

_serial = attrgetter("serial")


@dataclass(slots=True)
class Linear:
    """`constant + sum(coefficient * atom)`, with no zero coefficient. Never changed once built."""

    terms: dict[Expr, int]
    constant: int = 0

    @staticmethod
    def of(expr: Expr) -> Linear:
        """Returns the normal form of an index. It is cached on the node."""
        if (form := expr.form) is not None:
            return form  # type: ignore[return-value]
        for node in postorder((expr,), _unread_summands):
            form = _read(node)
            object.__setattr__(node, "form", form)
        assert isinstance(form, Linear)
        return form

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        return self.plus(other, 1)

    def __sub__(self, other: Linear | int) -> Linear:
        return self + -other if isinstance(other, int) else self.plus(other, -1)

    def __mul__(self, factor: int) -> Linear:
        terms = {atom: c * factor for atom, c in self.terms.items()} if factor else {}
        return Linear(terms, self.constant * factor)

    def __neg__(self) -> Linear:
        return self * -1

    def plus(self, other: Linear, factor: int) -> Linear:
        """Returns `self + other * factor`."""
        terms = self.terms.copy()
        for atom, c in other.terms.items():
            terms[atom] = total = terms.get(atom, 0) + c * factor
            if not total:
                del terms[atom]
        return Linear(terms, self.constant + other.constant * factor)

    def without(self, atom: Expr) -> Linear:
        return Linear({a: c for a, c in self.terms.items() if a is not atom}, self.constant)

    def divide(self, divisor: int) -> tuple[Linear, Linear]:
        """Returns q and r with `self == q * divisor + r`. q has the terms that divide exactly."""
        q, r = divmod(self.constant, divisor)
        return (
            Linear({a: c // divisor for a, c in self.terms.items() if c % divisor == 0}, q),
            Linear({a: c for a, c in self.terms.items() if c % divisor}, r),
        )

    def stride(self, var: Var) -> int | None:
        """Returns how much the value grows when `var` grows by one, or None if that varies."""
        if any(var in atom.variables for atom in self.terms if atom is not var):
            return None
        return self.terms.get(var, 0)

    def expr(self) -> Expr:
        """Returns the form as a canonical expression: positive terms first, the largest first."""
        terms = list(self.terms.items())
        if len(terms) > 1:
            terms.sort(key=_rank)
        constant = self.constant
        result: Expr
        if terms and (terms[0][1] > 0 or not constant):
            result = _scaled(*terms.pop(0))
        else:
            result, constant = index(constant), 0
        for atom, c in terms:
            result = Apply(Op.ADD if c > 0 else Op.SUB, (result, _scaled(atom, abs(c))))
        if constant:
            result = Apply(Op.ADD if constant > 0 else Op.SUB, (result, index(abs(constant))))
        return result


def _rank(term: tuple[Expr, int]) -> tuple[object, ...]:
    atom, c = term
    return c < 0, -abs(c), sorted(map(_serial, atom.variables))


def _scaled(atom: Expr, c: int) -> Expr:
    return atom if c == 1 else Apply(Op.MUL, (atom, index(c)))


def _unread_summands(node: Expr) -> tuple[Expr, ...]:
    is_sum = isinstance(node, Apply) and node.op in (Op.ADD, Op.SUB, Op.MUL)
    return tuple(x for x in node.operands if x.form is None) if is_sum else ()


def _read(node: Expr) -> Linear:
    if isinstance(node, Const):
        return Linear({}, int(node.value))
    if isinstance(node, Apply) and node.op in (Op.ADD, Op.SUB, Op.MUL):
        a, b = map(Linear.of, node.operands)
        if node.op is not Op.MUL:
            return a.plus(b, 1 if node.op is Op.ADD else -1)
        if not (a.terms and b.terms):
            return a * b.constant if a.terms else b * a.constant
    return Linear({node: 1})


def slack(condition: Expr) -> Linear | None:
    """Turns an inequality of indices into a form that is at least 0 exactly when it holds.

    For example `i < n` gives `n - i - 1`. Any other condition gives None.
    """
    match condition:
        case Apply(Op.LT | Op.LE as op, (a, b)) if a.type is INDEX:
            return Linear.of(b) - Linear.of(a) - int(op is Op.LT)
    return None


def at_least_zero(form: Linear) -> Expr:
    """Returns `form >= 0` as people write it, such as `i + j < n`. It inverts `slack`."""
    below = Linear({atom: -c for atom, c in form.terms.items() if c < 0})
    above = Linear({atom: c for atom, c in form.terms.items() if c > 0})
    if below.terms:
        return below.expr() < (above + form.constant + 1).expr()
    return index(-form.constant) <= above.expr()
