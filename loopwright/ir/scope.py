"""Range analysis: what is known about indices at a point in a program, and their bounds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import inf
from typing import Protocol, TypeAlias

from loopwright.dtypes import INDEX
from loopwright.ir.arith import conjuncts
from loopwright.ir.dag import postorder
from loopwright.ir.expr import Apply, Cast, Expr, Op, Select, Source, Var
from loopwright.ir.linear import Linear, slack
from loopwright.ir.ranges import value_ranges
from loopwright.ir.stmt import LoopKind

Interval: TypeAlias = tuple[float, float]
"""A closed interval. Each end is an int or an infinity."""

_UNBOUNDED: Interval = (-inf, inf)
_PROOF_STEPS = 3  # facts chained in one proof; the work grows exponentially with it


class Range(Protocol):
    """A loop of `var` over [0, extent)."""

    @property
    def var(self) -> Var: ...
    @property
    def extent(self) -> Expr: ...


class AnyLoop(Range, Protocol):
    """A `For`, or a loop that lowering has yet to build."""

    @property
    def kind(self) -> LoopKind: ...


class Scope:
    """The facts that hold at one point: the ranges of the enclosing loops, and the guards.

    A scope is immutable. `loop` and `assume` return the scopes nested in it.
    """

    __slots__ = (
        "_facts",
        "_intervals",
        "_limits",
        "_uniform",
        "copy_of",
        "simplified",
        "threads",
        "values",
    )

    def __init__(self) -> None:
        self._limits: dict[Expr, Interval] = {}  # the known bounds of single atoms
        self._facts: tuple[Linear, ...] = ()  # forms of several atoms that are at least 0
        self._intervals: dict[Expr, Interval] = {}  # cache
        self.simplified: dict[Expr, Expr] = {}  # the simplifier's cache
        self.threads: tuple[AnyLoop, ...] = ()  # the enclosing loops that are bound to threads
        self._uniform: Scope | None = None
        self.values: dict[Expr, Expr] = {}  # what the simplifier puts in place of some variables
        self.copy_of: tuple[Scope, Var] | None = None  # a scope that differs in one of those only

    @property
    def uniform(self) -> Scope:
        """The facts that hold for every thread of the block, even those that a guard excludes."""
        return self._uniform or self

    @staticmethod
    def of_shapes(sources: Iterable[Source]) -> Scope:
        """Returns the scope of a function that takes these arrays: no extent is negative."""
        forms = (Linear.of(extent) for source in sources for extent in source.extents)
        return Scope()._with_facts([form for form in forms if form.terms])

    def loop(self, var: Var, extent: Expr, begin: Expr | None = None) -> Scope:
        """Returns the inner scope in which `var` is in [begin, begin + extent)."""
        offset = Linear.of(var) if begin is None else Linear.of(var) - Linear.of(begin)
        return self._with_facts([offset, Linear.of(extent) - offset - 1])

    def binding(self, var: Var, value: Expr) -> Scope:
        """Returns the scope of one copy of an unrolled loop. The copies share what they can."""
        inner = object.__new__(Scope)  # `copy.copy` would take a tenth of the time to unroll
        inner._limits, inner._facts, inner._intervals = self._limits, self._facts, self._intervals
        inner.threads = self.threads
        inner.values, inner.copy_of = {**self.values, var: value}, (self, var)
        inner.simplified = {}
        inner._uniform = self._uniform and self._uniform.binding(var, value)
        return inner

    def over(self, loops: Iterable[Range]) -> Scope:
        """Returns the scope inside a nest of loops, given outermost first."""
        scope = self
        for loop in loops:
            scope = scope.loop(loop.var, loop.extent)
        return scope

    def inside(self, loop: AnyLoop) -> Scope:
        """Returns the scope of a loop's body. Unlike `loop`, it keeps track of GPU threads."""
        inner = self.loop(loop.var, loop.extent)
        if loop.kind.is_in_block:
            inner.threads, inner._uniform = (*self.threads, loop), self.uniform
        return inner

    def assume(self, condition: Expr) -> Scope:
        """Returns the inner scope in which `condition` holds. Only facts about indices are kept."""
        facts = []
        for part in conjuncts(condition):
            match part:
                case Apply(Op.EQ, (a, b)) if a.type is INDEX:
                    facts += [Linear.of(a) - Linear.of(b), Linear.of(b) - Linear.of(a)]
                case _ if fact := slack(part):
                    facts.append(fact)
        return self._with_facts(facts) if facts else self

    def _with_facts(self, facts: list[Linear]) -> Scope:
        """Returns the inner scope in which each of `facts` is at least 0."""
        inner = Scope()
        inner._limits = self._limits.copy()
        inner._facts, inner.values = self._facts, self.values
        if self._uniform or any(atom.reads for fact in facts for atom in fact.terms):
            own = {loop.var for loop in self.threads}
            common = [x for x in facts if not any(a.reads or a.variables & own for a in x.terms)]
            inner.threads, inner._uniform = self.threads, self.uniform._with_facts(common)
        for fact in facts:
            if len(fact.terms) > 1 and fact not in inner._facts:
                inner._facts += (fact,)
            for atom, c in fact.terms.items():
                # c * atom >= -rest, so an upper bound on the rest bounds the atom.
                rest = self.rough_bounds(fact.without(atom))[1]
                if rest != inf:
                    low, high = inner._limits.get(atom, _UNBOUNDED)
                    inner._limits[atom] = (
                        (max(low, -(rest // c)), high) if c > 0 else (low, min(high, rest // -c))
                    )
        return inner

    def bounds(self, form: Linear) -> Interval:
        """Returns an interval that holds every value of `form`."""
        if not self._facts and all(isinstance(atom, Var) for atom in form.terms):
            return self.rough_bounds(form)
        return self._least(form, _PROOF_STEPS, inf), -self._least(-form, _PROOF_STEPS, inf)

    def is_nonnegative(self, form: Linear) -> bool:
        """Whether `form >= 0` can be proved."""
        return self._least(form, _PROOF_STEPS, 0) >= 0

    def _least(self, form: Linear, steps: int, enough: float) -> float:
        """Returns a lower bound on `form`. The search stops once the bound reaches `enough`.

        Subtracting a fact can only lower a form, and may cancel terms that intervals overrate:
        with `n - i - 1 >= 0` known, `n - i` is at least `(n - i) - (n - i - 1)`, which is 1.
        """
        best, most = self.rough_bounds(form)
        if not steps or best >= min(enough, most) or most < enough < inf:
            return best
        for fact in self._facts_about(form):
            for atom, d in fact.terms.items():
                c = form.terms.get(atom, 0)
                if c * d > 0:
                    rest = (form if abs(d) == 1 else form * abs(d)).plus(fact, -abs(c))
                    bound = self._least(rest, steps - 1, enough)
                    if bound > -inf:
                        best = max(best, -(-bound // abs(d)))
                    break
            if best >= enough:
                break
        return best

    def _facts_about(self, form: Linear) -> Iterator[Linear]:
        """Yields the known facts, and those that the atoms imply, such as `min(a, b) <= a`."""
        yield from self._facts
        for atom in form.terms:
            if not isinstance(atom, Apply) or len(atom.operands) != 2:
                continue
            value, a, b = Linear.of(atom), *map(Linear.of, atom.operands)
            if atom.op is Op.MIN:
                yield from (a - value, b - value)
            elif atom.op is Op.MAX:
                yield from (value - a, value - b)
            elif atom.op is Op.FLOORDIV and not b.terms and b.constant > 0:
                remainder = a.plus(value, -b.constant)
                yield from (remainder, -remainder + (b.constant - 1))
            elif atom.op is Op.CHECKED or (
                atom.op is Op.MOD and b.terms and self.rough_bounds(b)[0] > 0
            ):
                yield b - value - 1

    def rough_bounds(self, form: Linear) -> Interval:
        """Bounds `form` term by term, which is quicker and looser than `bounds`."""
        low: float = form.constant
        high: float = form.constant
        for atom, c in form.terms.items():
            a, b = self._intervals.get(atom) or self._interval(atom)
            low, high = (low + c * a, high + c * b) if c > 0 else (low + c * b, high + c * a)
        return low, high

    def _interval(self, root: Expr) -> Interval:
        for atom in postorder((root,), self._unbounded_atoms_in):
            low, high = self._from_operands(atom)
            floor, ceiling = self._limits.get(atom, _UNBOUNDED)
            self._intervals[atom] = (max(low, floor), min(high, ceiling))
        return self._intervals[root]

    def _unbounded_atoms_in(self, atom: Expr) -> list[Expr]:
        forms = (Linear.of(operand) for operand in atom.operands if operand.type is INDEX)
        return [inner for form in forms for inner in form.terms if inner not in self._intervals]

    def _from_operands(self, atom: Expr) -> Interval:
        match atom:
            case Apply(op, (a, b)):
                return _apply(op, self.rough_bounds(Linear.of(a)), self.rough_bounds(Linear.of(b)))
            case Select(_, a, b):
                x, y = self.rough_bounds(Linear.of(a)), self.rough_bounds(Linear.of(b))
                return min(x[0], y[0]), max(x[1], y[1])
            case Cast(_, value) if not value.type.is_float:
                low, high = value_ranges(value)[value]
                return (low, high) if max(-low, high) < 2**62 else _UNBOUNDED
        return _UNBOUNDED


def _apply(op: Op, a: Interval, b: Interval) -> Interval:
    """Bounds an operation from the bounds of its operands."""
    match op:
        case Op.MIN:
            return min(a[0], b[0]), min(a[1], b[1])
        case Op.MAX:
            return max(a[0], b[0]), max(a[1], b[1])
        case Op.MUL:
            corners = [x * y if x and y else 0 for x in a for y in b]
            return min(corners), max(corners)
        case Op.FLOORDIV if b[0] > 0:
            corners = [x if abs(x) == inf else x // y for x in a for y in b]
            return min(corners), max(corners)
        case Op.FLOORDIV if a[0] >= 0 and b[0] >= 0:
            return 0, a[1]
        case Op.MOD if b[0] >= 0:
            return 0, min(max(b[1] - 1, 0), a[1] if a[0] >= 0 else inf)
        case Op.AND if a[0] >= 0 or b[0] >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case Op.XOR if min(a[0], b[0]) >= 0 and max(a[1], b[1]) < inf:
            return 0, (1 << int(max(a[1], b[1])).bit_length()) - 1
        case Op.CHECKED:
            return 0, max(b[1] - 1, 0)
    return _UNBOUNDED
