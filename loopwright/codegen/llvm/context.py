"""The context that a kernel runs in, as generated code sees it. `native/context.ll` fills one."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from loopwright.codegen.llvm.builder import Builder, Value, constant
from loopwright.dtypes import INT32
from loopwright.runtime.signature import Status

CONTEXT = Value("ptr", "%context")
NULL = Value("ptr", "null")


class Context(IntEnum):
    """Its words. A GPU's context has more after these."""

    PARALLEL_FOR = 0
    ACQUIRE = 1
    RELEASE = 2
    THREADS = 3
    STREAM = 4


def with_workspace(b: Builder, size: Value, run: Callable[[Value], Value]) -> Value:
    """Emits `run` on `size` bytes that are borrowed from the context, and returns its status."""
    workspace = b.call("ptr", b.load_word("ptr", CONTEXT, Context.ACQUIRE).name, CONTEXT, size)
    b.return_if(b.compare("icmp eq", workspace, NULL), constant(Status.OUT_OF_MEMORY, INT32))
    status = run(workspace)
    b.call("void", b.load_word("ptr", CONTEXT, Context.RELEASE).name, CONTEXT, workspace)
    return status
