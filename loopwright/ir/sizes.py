"""The symbolic extents of graphs: polynomials over named sizes, kept in a normal form.

An extent is an int or a `Size`. Unlike a `te` expression, a size multiplies out, so `==` and
hashing see that `(past + new) * 64` is `64 * new + 64 * past`, and shapes are plain tuples.

    ==, !=      whether the forms are the same. If they are not, the answer is `Undecided`
    <, <=, ...  a bool if that can be proved, and else a `Condition`, which has no truth value
"""

from __future__ import annotations

import itertools
import math
import numbers
import operator
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, wraps
from typing import Any, TypeAlias, TypeVar

import numpy as np

from loopwright.errors import LoopwrightError, SizeError

_T = TypeVar("_T")

_PROOF_STEPS = 4  # atoms taken apart in one proof; the work grows exponentially with it
_LIKELY = 64
_HUGE = 1 << 62  # no size reaches it, so min(n, INT64_MAX) is n
_serials = itertools.count(time.time_ns())  # unlike those that another process has pickled


@dataclass(frozen=True)
class Symbol:
    """A size that is at least 0. The inputs give a named one, and a node finds a `fresh` one."""

    name: str
    serial: int = 0
    origins: list[Any] = field(default_factory=list, compare=False, repr=False)  # those nodes
    memo: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)  # see `_memoized`

    @staticmethod
    def fresh(name: str) -> Symbol:
        return Symbol(name, next(_serials))

    @property
    def key(self) -> tuple[Any, ...]:
        return 0, self.serial, self.name

    def __reduce__(self) -> Any:
        return Symbol, (self.name, self.serial)

    def __str__(self) -> str:
        return self.name if self.name.isidentifier() else repr(self.name)


@dataclass(frozen=True)
class Term:
    """`a // b`, `min(a, b)` or `max(a, b)`: what a polynomial cannot express. `a // 0` is 0."""

    op: str
    a: Dim
    b: Dim

    @cached_property
    def key(self) -> tuple[Any, ...]:
        return 1, self.op, _key(self.a), _key(self.b)


Atom: TypeAlias = Symbol | Term
Monomial: TypeAlias = tuple[Atom, ...]  # a product, in the order of the atoms' keys
Polynomial: TypeAlias = Mapping[Monomial, int]


ON_VALUES: dict[str, Callable[..., Any]] = {}
"""The graph's operators by name, for results that are not sizes, such as `n / 2`."""


def _arithmetic(name: str, function: Callable[..., Any] | None, is_swapped: bool = False) -> Any:
    def apply(self: Any, other: Any) -> Any:
        if function and isinstance(other, Size | numbers.Integral):
            given = other if isinstance(other, Size) else int(other)
            return function(given, self) if is_swapped else function(self, given)
        if not isinstance(other, Size | Condition | numbers.Real | np.ndarray | np.generic):
            return NotImplemented
        return ON_VALUES[name](*((other, self) if is_swapped else (self, other)))

    return apply


def _memoized(function: Callable[..., _T]) -> Callable[..., _T]:
    """Caches a function of sizes. A result that involves a fresh symbol is kept on that symbol.

    Its `origins` lead to a graph, which a shared cache would keep alive with its weights, and would
    confuse with an unpickled copy, whose symbols are equal.
    """
    shared = lru_cache(1 << 14)(function)

    @wraps(function)
    def cached(*args: Any) -> _T:
        for x in args:
            if type(x) is Size and (memo := x.memo) is not None:
                if (key := (function, *args)) not in memo:
                    memo[key] = function(*args)
                return memo[key]  # type: ignore[no-any-return]
        return shared(*args)

    return cached


@_memoized
def _sum(a: Dim, b: Dim, factor: int = 1) -> Dim:
    terms = dict(polynomial(a))
    for monomial, c in polynomial(b).items():
        terms[monomial] = terms.get(monomial, 0) + c * factor
    return from_polynomial(terms)


def _difference(a: Dim, b: Dim) -> Dim:
    return _sum(a, b, -1)


@_memoized
def _product(a: Dim, b: Dim) -> Dim:
    terms: dict[Monomial, int] = {}
    for (x, c), (y, d) in itertools.product(polynomial(a).items(), polynomial(b).items()):
        monomial = tuple(sorted(x + y, key=operator.attrgetter("key")))
        terms[monomial] = terms.get(monomial, 0) + c * d
    return from_polynomial(terms)


def floor_divide(a: Dim, b: Dim) -> Dim:
    """`a // b`. A factor of `a` cancels, so `n * m // m` is `n` even in a call where m is 0."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b else 0
    if b == 0 or (exact := divided(a, b)) is not None:
        return 0 if b == 0 else exact  # type: ignore[return-value]
    if not isinstance(b, int):
        return size_of(Term("//", a, b))
    if b < 0:
        return floor_divide(-a, -b)
    whole = from_polynomial({x: c // b for x, c in polynomial(a).items() if not (x and c % b)})
    rest = polynomial(a - whole * b)
    common = math.gcd(b, *(c for x, c in rest.items() if x))
    top = from_polynomial({x: c // common for x, c in rest.items()})
    low, high = bounds(top)
    is_fraction = low >= 0 and high < b // common
    return whole if is_fraction else whole + size_of(Term("//", top, b // common))


def _remainder(a: Dim, b: Dim) -> Dim:
    return a - b * floor_divide(a, b)


def at_least_zero(slack: Dim) -> Condition | bool:
    if is_nonnegative(slack):
        return True
    return False if is_nonnegative(-slack - 1) else Condition(slack // _content(slack))


def equal(a: Dim, b: Dim) -> Condition | bool:
    """Returns the condition that two extents are equal in a call."""
    gap = a - b
    if isinstance(gap, int):
        return gap == 0
    is_apart = is_nonnegative(gap - 1) or is_nonnegative(-gap - 1)
    return False if is_apart else Condition(gap // _content(gap), is_equality=True)


def _content(extent: Dim) -> int:
    return math.gcd(*polynomial(extent).values())


class Size:
    """An extent that is known only when the graph runs. Integer arithmetic gives other sizes."""

    __slots__ = ("_hash", "key", "memo", "symbols", "terms")
    __array_ufunc__: Any = None  # so that `np.int64(2) * size` comes here

    def __init__(self, terms: Polynomial) -> None:
        self.terms: Polynomial = dict(sorted(terms.items(), key=_rank, reverse=True))
        self.key = tuple((tuple(atom.key for atom in x), c) for x, c in self.terms.items())
        self._hash = hash(self.key)
        found = (symbol for x in self.terms for atom in x for symbol in _symbols_of(atom))
        self.symbols: tuple[Symbol, ...] = tuple(dict.fromkeys(found))
        self.memo = next((x.memo for x in self.symbols if x.serial), None)

    @property
    def atom(self) -> Atom | None:
        """The symbol or the term that this size is, if it is no more than that."""
        (monomial, c), *others = self.terms.items()
        return monomial[0] if (len(monomial), c, others) == (1, 1, []) else None

    def at(self, values: Mapping[Symbol, int]) -> int:
        """Returns the size's value, given that of each symbol."""
        total = 0
        for monomial, c in self.terms.items():
            for x in monomial:
                if isinstance(x, Symbol):
                    c *= values[x]
                else:
                    c *= OPERATIONS[x.op](value_at(x.a, values), value_at(x.b, values))
            total += c
        return total

    __add__ = __radd__ = _arithmetic("add", _sum)
    __sub__ = _arithmetic("subtract", _difference)
    __rsub__ = _arithmetic("subtract", _difference, True)
    __mul__ = __rmul__ = _arithmetic("multiply", _product)
    __floordiv__ = _arithmetic("floor_divide", floor_divide)
    __rfloordiv__ = _arithmetic("floor_divide", floor_divide, True)
    __mod__, __rmod__ = _arithmetic("mod", _remainder), _arithmetic("mod", _remainder, True)
    __truediv__, __rtruediv__ = _arithmetic("divide", None), _arithmetic("divide", None, True)
    __lt__ = _arithmetic("less", lambda a, b: at_least_zero(b - a - 1))
    __le__ = _arithmetic("less_equal", lambda a, b: at_least_zero(b - a))
    __gt__ = _arithmetic("greater", lambda a, b: at_least_zero(a - b - 1))
    __ge__ = _arithmetic("greater_equal", lambda a, b: at_least_zero(a - b))
    __rpow__ = _arithmetic("power", None, True)

    def __pow__(self, other: Any) -> Any:
        if isinstance(other, int | np.integer):
            return math.prod([self] * int(other)) if other >= 0 else self ** float(other)
        return ON_VALUES["power"](self, other)

    def __divmod__(self, other: Dim) -> tuple[Dim, Dim]:
        return self // other, self % other

    def __neg__(self) -> Dim:
        return _product(self, -1)

    def __abs__(self) -> Dim:
        return maximum(self, -self)

    def __eq__(self, other: object) -> Any:
        if type(other) is Size and self.key == other.key:
            return True
        return isinstance(other, Size | int | np.integer) and Undecided(False, "equal", self, other)

    def __ne__(self, other: object) -> Any:
        same = self == other
        return ~same if type(same) is Undecided else not same

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        return not equal(self, 0)

    def __reduce__(self) -> Any:
        return Size, (self.terms,)

    def __repr__(self) -> str:
        return text(self)


Dim: TypeAlias = int | Size


class Undecided(int):
    """What `==` gives for sizes that may or may not be equal in a run.

    Python takes it for False, so shapes compare as tuples do. A graph compares the two in each run.
    """

    operator: str
    operands: tuple[Any, ...]

    def __new__(cls, truth: Any, operator: str = "", *operands: Any) -> Undecided:
        made = super().__new__(cls, bool(truth))
        made.operator, made.operands = operator, operands
        return made

    def __invert__(self) -> Undecided:
        return Undecided(not self, "invert", self)

    def __and__(self, other: Any) -> Any:
        is_known = isinstance(other, int)
        return Undecided(self and other, "bitwise_and", self, other) if is_known else NotImplemented

    def __or__(self, other: Any) -> Any:
        is_known = isinstance(other, int)
        return Undecided(self or other, "bitwise_or", self, other) if is_known else NotImplemented

    __rand__, __ror__ = __and__, __or__

    def __repr__(self) -> str:
        return repr(bool(self))


@dataclass(frozen=True, repr=False)
class Condition:
    """`slack >= 0`, or `slack == 0`, which holds in some calls and fails in others."""

    slack: Dim
    is_equality: bool = False

    def sides(self) -> tuple[Dim, Dim]:
        """Returns a and b for which it is `a <= b` or `a == b`, with no negative coefficient."""
        above = from_polynomial({x: c for x, c in polynomial(self.slack).items() if c > 0})
        return above - self.slack, above

    def holds_at(self, values: Mapping[Symbol, int]) -> bool:
        slack = value_at(self.slack, values)
        return slack == 0 if self.is_equality else slack >= 0

    __and__ = __rand__ = _arithmetic("bitwise_and", None)
    __or__ = __ror__ = _arithmetic("bitwise_or", None)

    def __invert__(self) -> Any:
        return ON_VALUES["invert"](self)

    def __bool__(self) -> bool:
        raise LoopwrightError(f"whether {self} is known only when the graph runs.")

    def __repr__(self) -> str:
        below, above = self.sides()
        return f"{below} {'==' if self.is_equality else '<='} {above}"


class SizeMismatch(LoopwrightError):
    """Two extents must be equal, and may or may not be. An importer can assume that they are."""

    pair: tuple[Dim, Dim]


def mismatch_error(message: str, pairs: Iterable[tuple[Any, Any]]) -> LoopwrightError:
    """Returns the error for `pairs` of extents that should have been equal."""
    a, b = next((pair for pair in pairs if Size in map(type, pair) and pair[0] != pair[1]), (0, 0))
    if not isinstance(equal(a, b), Condition):
        return LoopwrightError(message)
    error = SizeMismatch(f"{message}\n  Give {a} and {b} one name if they are always equal.")
    error.pair = a, b
    return error


def size_of(atom: Atom) -> Size:
    return Size({(atom,): 1})


def polynomial(extent: Dim) -> Polynomial:
    return extent.terms if isinstance(extent, Size) else {(): extent} if extent else {}


def from_polynomial(terms: Polynomial) -> Dim:
    kept = {x: c for x, c in terms.items() if c}
    return Size(kept) if any(kept) else kept.get((), 0)


def value_at(extent: Dim, values: Mapping[Symbol, int]) -> int:
    return extent.at(values) if isinstance(extent, Size) else extent


def estimate(extent: Dim) -> int:
    """Returns a likely value of `extent`, for choices that change only the speed."""
    return value_at(extent, dict.fromkeys(symbols_in(extent), _LIKELY))


def minimum(a: Dim, b: Dim) -> Dim:
    a, b = sorted((a, b), key=_key)  # so that the order does not choose between equal values
    for low, high in ((a, b), (b, a)):
        if is_nonnegative(high - low) or _is_unreachable(high, low, 1):
            return low
    return size_of(Term("min", a, b))


def maximum(a: Dim, b: Dim) -> Dim:
    a, b = sorted((a, b), key=_key)
    for low, high in ((a, b), (b, a)):
        if is_nonnegative(high - low) or _is_unreachable(low, high, -1):
            return high
    return size_of(Term("max", a, b))


def _is_unreachable(far: Dim, other: Dim, sign: int) -> bool:
    """Whether `far` is about as far out as an int64 goes, and `other` is not."""
    constants = [sign * polynomial(x).get((), 0) for x in (far, other)]
    return constants[0] >= _HUGE > 2 * constants[1] and Size in (type(far), type(other))


OPERATIONS: Mapping[str, Callable[[Any, Any], Any]] = {
    "//": floor_divide,
    "min": minimum,
    "max": maximum,
}


def divided(a: Dim, b: Dim) -> Dim | None:
    """Returns `a / b` if `b` divides `a` as a polynomial, else None."""
    if b == 0:
        return None
    (lead, scale), quotient = next(iter(polynomial(b).items())), 0
    while a != 0:
        monomial, c = next(iter(polynomial(a).items()))
        if c % scale or Counter(lead) - Counter(monomial):
            return None
        step = from_polynomial({without(monomial, lead): c // scale})
        a, quotient = a - step * b, quotient + step
    return quotient


def without(monomial: Monomial, factor: Monomial) -> Monomial:
    return tuple((Counter(monomial) - Counter(factor)).elements())


def substitute(value: Any, values: Mapping[Any, Dim]) -> Any:
    """Replaces atoms in a size, a condition, a call that has `with_sizes`, or a tuple of those."""

    def replaced(atom: Atom) -> Dim:
        if atom in values or isinstance(atom, Symbol):
            return values.get(atom, size_of(atom))
        made = OPERATIONS[atom.op](substitute(atom.a, values), substitute(atom.b, values))
        return values.get(made.atom, made) if isinstance(made, Size) else made

    if isinstance(value, Size):
        return sum(c * math.prod(map(replaced, x)) for x, c in value.terms.items())
    if isinstance(value, Condition):
        slack = substitute(value.slack, values)
        made = equal(slack, 0) if value.is_equality else at_least_zero(slack)
        if made is False:
            raise violation(value, values)
        return made
    if isinstance(value, tuple):
        items = (substitute(x, values) for x in value)
        return tuple(items) if type(value) is tuple else type(value)(*items)
    return value.with_sizes(values) if hasattr(value, "with_sizes") else value


def violation(condition: Condition, values: Mapping[Any, Dim]) -> SizeError:
    given = (f"{x} is {values[x]}" for x in symbols_in(condition) if x in values)
    return SizeError(f"the sizes must have {condition}, but {' and '.join(given)}.")


def symbols_in(value: Any) -> Iterator[Symbol]:
    """Yields the symbols of anything that `substitute` takes, perhaps more than once."""
    if isinstance(value, tuple):
        for item in value:
            if type(item) is not int:
                yield from symbols_in(item)
    elif isinstance(value, Condition):
        yield from symbols_in(value.slack)
    elif isinstance(value, Size) or hasattr(value, "with_sizes"):
        yield from value.symbols


def _symbols_of(atom: Atom) -> Iterable[Symbol]:
    return (atom,) if isinstance(atom, Symbol) else symbols_in((atom.a, atom.b))


def bounds(extent: Dim) -> tuple[float, float]:
    """Returns an interval that holds every value of `extent`."""
    low: float = 0
    high: float = 0
    for monomial, c in polynomial(extent).items():
        ends: tuple[float, ...] = (c, c)
        for atom in monomial:
            corners = [x * y if x and y else 0 for x in ends for y in _atom_bounds(atom)]
            ends = min(corners), max(corners)
        low, high = low + ends[0], high + ends[1]
    return low, high


def _atom_bounds(atom: Atom) -> tuple[float, ...]:
    if isinstance(atom, Symbol):
        return 0, math.inf
    a, b = bounds(atom.a), bounds(atom.b)
    if atom.op != "//":
        return tuple(map(min if atom.op == "min" else max, a, b))
    if isinstance(atom.b, int):
        return tuple(x if math.isinf(x) else x // atom.b for x in a)
    return (0, a[1]) if min(a[0], b[0]) >= 0 else (-math.inf, math.inf)


@_memoized
def is_nonnegative(extent: Dim, steps: int = _PROOF_STEPS) -> bool:
    """Whether `extent >= 0` can be proved: by intervals, or by taking one of its terms apart."""
    low, high = bounds(extent)
    if low >= 0 or high < 0 or not steps:
        return low >= 0
    for monomial, c in polynomial(extent).items():
        if len(monomial) != 1 or not isinstance(term := monomial[0], Term):
            continue
        rest = extent - c * size_of(term)
        if term.op != "//":
            cases = (is_nonnegative(rest + c * x, steps - 1) for x in (term.a, term.b))
            if (all if (term.op == "min") == (c > 0) else any)(cases):
                return True
        elif isinstance(d := term.b, int):  # a - d + 1 <= d * (a // d) <= a
            least = d * rest + c * (term.a - (d - 1) * (c > 0))
            if is_nonnegative(least + d - 1, steps - 1):
                return True
    return False


def text(extent: Dim, name: Callable[[Symbol], str] = str) -> str:
    """Writes an extent as a Python expression."""

    def factor(atom: Atom, is_alone: bool) -> str:
        if isinstance(atom, Symbol):
            return name(atom)
        if atom.op != "//":
            return f"{atom.op}({text(atom.a, name)}, {text(atom.b, name)})"
        quotient = f"{grouped(atom.a)} // {grouped(atom.b)}"
        return quotient if is_alone else f"({quotient})"

    def grouped(x: Dim) -> str:
        is_plain = isinstance(x, int) or isinstance(x.atom, Symbol)
        return text(x, name) if is_plain else f"({text(x, name)})"

    written = ""
    for monomial, c in sorted(polynomial(extent).items(), key=lambda item: item[1] < 0):
        is_alone = len(monomial) == abs(c) == 1 and (c > 0 or bool(written))
        parts = [str(abs(c))] * (abs(c) != 1 or not monomial)
        sign = (" - " if c < 0 else " + ") if written else "-" * (c < 0)
        written += sign + " * ".join([*parts, *(factor(x, is_alone) for x in monomial)])
    return written or "0"


def _key(extent: Dim) -> tuple[Any, ...]:
    return extent.key if isinstance(extent, Size) else (((), extent),)


def _rank(item: tuple[Monomial, int]) -> tuple[Any, ...]:
    """Orders monomials by degree and then by their atoms, as long division needs."""
    return len(item[0]), [atom.key for atom in item[0]]
