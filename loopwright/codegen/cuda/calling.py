"""Writes LLVM functions that call the CUDA driver.

Every driver call is checked. The first failure is kept in the call's `Context`, and all later
driver calls are skipped, except those that free something.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from loopwright.codegen.cuda.records import CONTEXT_TYPE, NEXT, Context
from loopwright.codegen.llvm.builder import Builder, Value, i32, i64
from loopwright.codegen.llvm.context import CONTEXT
from loopwright.runtime.signature import Status

_OUT_OF_MEMORY = 2  # from cuda.h
_GLOBAL_LOCK = Value("ptr", "@lock")
_FIELD_TYPES = {
    Context.STATUS: "i32",
    Context.CAPTURE: "i32",
    Context.CUDA_CONTEXT_ID: "i64",
    Context.QUEUED: "i64",
    Context.CHECKING: "i64",
}
_Body = Callable[..., Value | None]


class Definition(NamedTuple):
    head: str
    types: list[str]
    takes_context: bool
    body: _Body


class Definitions(list[Definition]):
    def add(
        self, head: str, types: str = "", takes_context: bool = True
    ) -> Callable[[_Body], None]:
        """Returns a decorator that lists a Python function as the emitter of a runtime function."""
        return lambda body: self.append(Definition(head, types.split(), takes_context, body))


class Function(Builder):
    """A function of the runtime. Its first parameter is the context, or else it makes its own."""

    def __init__(
        self, head: str, params: list[Value], takes_context: bool, used: dict[str, None]
    ) -> None:
        super().__init__(head, [CONTEXT] * takes_context + params)
        self.used = used  # the driver's functions that the runtime calls so far
        self.context = CONTEXT if takes_context else self.zeros(CONTEXT_TYPE)

    def variable(self, first: Value) -> Value:
        self.do(f"store {first}, {(place := self.alloca(first.type))}")
        return place

    def zeros(self, type: str) -> Value:
        return self.variable(Value(type, "zeroinitializer"))

    def get(self, field: Context) -> Value:
        return self.load_word(_FIELD_TYPES.get(field, "ptr"), self.context, field)

    def set(self, field: Context, value: Value) -> None:
        self.store_word(value, self.context, field)

    def is_zero(self, value: Value, predicate: str = "eq") -> Value:
        return self.compare(f"icmp {predicate}", value, Value(value.type, "zeroinitializer"))

    def is_set(self, value: Value) -> Value:
        return self.is_zero(value, "ne")

    def if_set(self, value: Value) -> AbstractContextManager[None]:
        return self.when(self.is_set(value))

    def if_zero(self, value: Value) -> AbstractContextManager[None]:
        return self.when(self.is_zero(value))

    def if_ok(self) -> AbstractContextManager[None]:
        return self.if_zero(self.get(Context.STATUS))

    @contextmanager
    def locked(self, lock: Value = _GLOBAL_LOCK) -> Iterator[None]:
        self.call("i32", "@pthread_mutex_lock", lock)
        yield
        self.call("i32", "@pthread_mutex_unlock", lock)

    def fail(self, status: Value) -> None:
        with self.if_ok():
            self.set(Context.STATUS, status)

    def fail_if(self, condition: Value, status: int) -> None:
        with self.when(condition):
            self.fail(i32(status))

    def new_record(self, words: Value) -> Value:
        """Allocates zeros on the host, or else fails the call and returns null."""
        record = self.call("ptr", "@calloc", words, i64(8))
        self.fail_if(self.is_zero(record), Status.OUT_OF_MEMORY)
        return record

    def attempt(self, function: str, *args: Value) -> Value:
        """Calls the driver, and returns its result for the caller to check."""
        self.used[function] = None
        return self.call("i32", self.load("ptr", Value("ptr", f"@{function}.at")).name, *args)

    def always_call(self, function: str, *args: Value) -> None:
        """Calls the driver even after an earlier failure, and records a new failure."""
        code = self.attempt(function, *args)
        with self.if_set(code):
            is_full = self.compare("icmp eq", code, i32(_OUT_OF_MEMORY))
            other = self.binary("add", code, i32(Status.DRIVER_ERROR))
            self.fail(self.select(is_full, i32(Status.OUT_OF_MEMORY), other))

    def driver(self, function: str, *args: Value) -> None:
        with self.if_ok():
            self.always_call(function, *args)

    def fetch(
        self, type: str, function: str, *args: Value, before: tuple[Value, ...] = ()
    ) -> Value:
        """Calls the driver, and returns what it stored through its output pointer, or else zero."""
        self.driver(function, *before, place := self.zeros(type), *args)
        return self.load(type, place)

    @contextmanager
    def each(self, first: Value) -> Iterator[Value]:
        """Loops over a linked list. The body may free the record that it is given."""
        cursor, (test, body, after) = self.variable(first), self.labels("test", "item", "after")
        self.jump(test)
        self.begin(test)
        self.branch(self.is_set(record := self.load("ptr", cursor)), body, after)
        self.begin(body)
        self.do(f"store {self.load_word('ptr', record, NEXT)}, {cursor}")
        yield record
        self.jump(test)
        self.begin(after)

    def free_all(self, first: Value) -> None:
        with self.each(first) as record:
            self.call("void", "@free", record)
