"""A thin writer of LLVM IR as text, which is many times faster than building it as objects."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from loopwright.dtypes import INT32, DType


class Value(NamedTuple):
    """An LLVM operand. It prints with its type, as in `i64 %3`."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def lanes_of(self, scalar: str) -> str:
        """Returns the type that has as many lanes as this value, each of type `scalar`."""
        return f"{self.type.split()[0]} x {scalar}>" if self.type.startswith("<") else scalar


@cache
def type_of(dtype: DType) -> str:
    """Returns the LLVM type. A 16-bit float is an `i16`, since it is only moved or converted."""
    scalar = {32: "float", 64: "double"}.get(dtype.bits * dtype.is_float, f"i{dtype.bits}")
    return vector_of(scalar, dtype.lanes)


def vector_of(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def extension(dtype: DType) -> str:
    """Returns the parameter attribute with which C passes an integer of under 32 bits."""
    return "" if dtype.bits >= 32 else " signext" if dtype.is_signed else " zeroext"


def constant(value: bool | int | float, dtype: DType) -> Value:
    """Returns a constant with `value` in every lane of `dtype`."""
    if dtype.is_half:
        text = str(dtype.numpy.type(value).view("int16"))
    elif dtype.is_float:
        text = "0x" + struct.pack(">d", value).hex()  # LLVM spells any float as a double's bits
    else:
        half = 1 << dtype.bits - 1
        text = str((int(value) + half) % (2 * half) - half)
    if dtype.lanes > 1:
        text = f"splat ({type_of(dtype.scalar)} {text})"
    return Value(type_of(dtype), text)


def constants(values: Sequence[int], dtype: DType) -> Value:
    items = ", ".join(str(constant(value, dtype.scalar)) for value in values)
    return Value(type_of(dtype.vector(len(values))), f"<{items}>")


def i32(value: int) -> Value:
    return Value("i32", str(int(value)))


def i64(value: int) -> Value:
    return Value("i64", str(int(value)))


def string(name: str, text: str) -> str:
    """Returns the definition of a private global that holds `text` as a C string."""
    data = text.encode() + b"\0"
    escaped = "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data)
    return f'@{name} = private constant [{len(data)} x i8] c"{escaped}"'


@dataclass(slots=True)
class Cursor:
    """A place in a function at which code can be added. It may hold others among its lines."""

    label: str  # of the block that it has reached
    lines: list[str | Cursor] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join(map(str, self.lines))


class Loop(NamedTuple):
    """A loop that is being written, and the places at which code can be added to it."""

    counter: Value
    preheader: Cursor  # runs before the first iteration, if there is one
    entry: str  # the block that jumps to the first iteration
    phis: Cursor
    start: Cursor  # of each iteration
    latch: Cursor  # ends each iteration


class Builder:
    """Writes one LLVM function. Intrinsics need no declaration, as LLVM adds one on first use.

    Every function has the attribute group #0, which `machine.py` defines.
    """

    def __init__(self, head: str, params: Sequence[Value], attributes: str = "") -> None:
        self._head = f"define {head}({', '.join(map(str, params))}) #0 {attributes} {{"
        self._allocas: list[str] = []
        self._numbers = itertools.count()
        self.cursor = Cursor("entry")

    @property
    def label(self) -> str:
        return self.cursor.label

    def do(self, instruction: str) -> None:
        self.cursor.lines.append(f"  {instruction}")

    def value(self, type: str, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self.cursor.lines.append(f"  {name} = {instruction}")
        return Value(type, name)

    def binary(self, opcode: str, a: Value, b: Value) -> Value:
        return self.value(a.type, f"{opcode} {a}, {b.name}")

    def compare(self, predicate: str, a: Value, b: Value) -> Value:
        return self.value(a.lanes_of("i1"), f"{predicate} {a}, {b.name}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.value(a.type, f"select {condition}, {a}, {b}")

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        listed = constants(picks, INT32)
        element = a.type[a.type.index("x") + 2 : -1]
        return self.value(vector_of(element, len(picks)), f"shufflevector {a}, {b}, {listed}")

    def any_lane(self, mask: Value) -> Value:
        return self.call("i1", "@llvm.vector.reduce.or", mask)

    def convert(self, opcode: str, value: Value, type: str) -> Value:
        return self.value(type, f"{opcode} {value} to {type}")

    def call(self, type: str, callee: str, *args: Value, inline: bool = False) -> Value:
        instruction = f"call {type} {callee}({', '.join(map(str, args))}){' alwaysinline' * inline}"
        if type == "void":
            self.do(instruction)
            return Value(type, "")
        return self.value(type, instruction)

    def offset(self, pointer: Value, element: str, index: Value) -> Value:
        return self.value(index.lanes_of("ptr"), f"getelementptr {element}, {pointer}, {index}")

    def load(self, type: str, pointer: Value) -> Value:
        return self.value(type, f"load {type}, {pointer}")

    def word(self, array: Value, position: int | Value) -> Value:
        """Returns a pointer into an array of 8-byte slots."""
        return self.offset(array, "i64", i64(position) if isinstance(position, int) else position)

    def load_word(self, type: str, array: Value, position: int | Value) -> Value:
        return self.load(type, self.word(array, position))

    def store_word(self, value: Value, array: Value, position: int | Value) -> None:
        self.do(f"store {value}, {self.word(array, position)}")

    def alloca(self, type: str, alignment: int = 8) -> Value:
        name = f"%v{next(self._numbers)}"
        self._allocas.append(f"  {name} = alloca {type}, align {alignment}")
        return Value("ptr", name)

    def phi(self, *incoming: tuple[Value, str]) -> Value:
        arms = ", ".join(f"[{value.name}, %{label}]" for value, label in incoming)
        return self.value(incoming[0][0].type, f"phi {incoming[0][0].type} {arms}")

    def labels(self, *roles: str) -> list[str]:
        number = next(self._numbers)
        return [f"{role}{number}" for role in roles]

    def begin(self, label: str) -> None:
        self.cursor.lines.append(f"{label}:")
        self.cursor.label = label

    def jump(self, label: str) -> str:
        """Ends the current block, and returns its label."""
        self.do(f"br label %{label}")
        return self.label

    def branch(self, condition: Value, then: str, otherwise: str) -> str:
        self.do(f"br {condition}, label %{then}, label %{otherwise}")
        return self.label

    def return_if(self, condition: Value, result: Value) -> None:
        leave, stay = self.labels("fail", "pass")
        self.branch(condition, leave, stay)
        self.begin(leave)
        self.do(f"ret {result}")
        self.begin(stay)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Emits an `if`: the code written in the block runs only if `condition` holds."""
        then, after = self.labels("then", "after")
        self.branch(condition, then, after)
        self.begin(then)
        yield
        self.jump(after)
        self.begin(after)

    @contextmanager
    def at(self, cursor: Cursor) -> Iterator[None]:
        """Adds the code written in the block at `cursor`."""
        saved, self.cursor = self.cursor, cursor
        yield
        self.cursor = saved

    def _reserve(self) -> Cursor:
        self.cursor.lines.append(cursor := Cursor(self.label))
        return cursor

    @contextmanager
    def loop(self, begin: Value, end: Value) -> Iterator[Loop]:
        """Emits a loop around the code written in the block, with a counter in [begin, end)."""
        entered, ready, body, latch, after = self.labels("pre", "ready", "loop", "latch", "after")
        self.branch(self.compare("icmp slt", begin, end), entered, after)
        self.begin(entered)
        preheader = self._reserve()
        self.jump(ready)
        self.begin(ready)
        self.jump(body)
        self.begin(body)
        following = Value("i64", f"%{latch}.next")
        counter = self.phi((begin, ready), (following, latch))
        loop = Loop(counter, preheader, ready, self._reserve(), self._reserve(), Cursor(latch))
        yield loop
        self.jump(latch)
        self.begin(latch)
        self.cursor.lines.append(loop.latch)
        self.do(f"{following.name} = add nsw {counter}, 1")
        self.branch(self.compare("icmp ne", following, end), body, after)
        self.begin(after)

    def induction(self, loop: Loop, first: Value, step: int) -> Value:
        """Returns an index or a byte pointer that grows by `step` in each iteration of `loop`.

        Empty assembly hides that from LLVM, which then leaves it as it is.
        """
        following = Value(first.type, f"%v{next(self._numbers)}")
        with self.at(loop.phis):
            own = self.phi((first, loop.entry), (following, loop.latch.label))
        with self.at(loop.latch):
            is_pointer = first.type == "ptr"
            moved = (
                self.offset(own, "i8", i64(step))
                if is_pointer
                else self.binary("add", own, i64(step))
            )
            self.do(f'{following.name} = call {first.type} asm "", "=r,0"({moved})')
        return own

    def finish(self, result: Value | None = None) -> str:
        """Ends the function with a `ret` of `result`, and returns its text."""
        self.do(f"ret {result or 'void'}")
        return "\n".join([self._head, "entry:", *self._allocas, str(self.cursor), "}\n"])
