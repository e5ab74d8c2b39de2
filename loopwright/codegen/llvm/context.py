"""The context: the record through which a kernel gets threads and memory from the runtime."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from loopwright.codegen.llvm.builder import Builder, Value, i32
from loopwright.runtime.signature import Status

CONTEXT = Value("ptr", "%context")
NULL = Value("ptr", "null")
OK = i32(Status.OK)


class Context(IntEnum):
    """The layout of a context, in 8-byte words. It must match `native/context.ll`."""

    PARALLEL_FOR = 0
    ACQUIRE = 1
    RELEASE = 2
    THREADS = 3
    STREAM = 4


def with_workspace(b: Builder, size: Value, run: Callable[[Value], Value]) -> Value:
    """Emits `run` between acquiring and releasing `size` bytes, and returns its status."""
    workspace = b.call("ptr", b.load_word("ptr", CONTEXT, Context.ACQUIRE).name, CONTEXT, size)
    b.return_if(b.compare("icmp eq", workspace, NULL), i32(Status.OUT_OF_MEMORY))
    status = run(workspace)
    b.call("void", b.load_word("ptr", CONTEXT, Context.RELEASE).name, CONTEXT, workspace)
    return status
