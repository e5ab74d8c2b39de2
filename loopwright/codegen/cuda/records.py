"""The records of the runtime that calls the CUDA driver. Each layout counts 8-byte words."""

from __future__ import annotations

from enum import IntEnum

from loopwright.codegen.llvm.context import Context as Common

MAX_REPLAYS = 8  # that one function keeps in one CUDA context


class Context(IntEnum):
    """One call, with all the functions that it calls. The first five words are as on a CPU."""

    ACQUIRE = Common.ACQUIRE
    RELEASE = Common.RELEASE
    STREAM = Common.STREAM
    STATUS = 5
    CAPTURE = 6  # not zero while the caller captures the stream in a graph of its own
    CUDA_CONTEXT = 7
    CUDA_CONTEXT_ID = 8
    OWNER = 9  # the `State` of the outermost function
    STATE = 10  # that of the function which is now queueing
    FLAG = 11  # on the device; a kernel sets it if an index is out of range
    WORKSPACES = 12  # a list
    FIRST = 13  # of the list of launches that the driver has yet to be given
    LAST = 14
    QUEUED = 15  # the length of that list
    CHECKING = 16  # the length of its part that ends with the last kernel to check indices


class Program(IntEnum):
    """Lists a function's kernels and constants."""

    STATES = 0
    CUBIN = 1
    PTX = 2
    KERNEL_COUNT = 3
    KERNELS = 4  # name, bytes of dynamic shared memory
    CONSTANT_COUNT = 5
    CONSTANTS = 6  # data, bytes


NEXT = 0
"""The word at which a `State`, a `Workspace` or a `Launch` points to the next in its list."""


class Workspace(IntEnum):
    """Device memory that a call holds until it ends."""

    ADDRESS = 1
    BYTES = 2
    IS_TAKEN = 3


class Launch(IntEnum):
    """One launch of a kernel. From `KERNEL` to `VALUES`, it is a CUDA_KERNEL_NODE_PARAMS."""

    NODE = 1  # its node, once it is in a graph
    COUNT = 2  # of its values
    KERNEL = 3
    EXTENTS = 4  # seven of 32 bits: the grid, the block and the bytes of dynamic shared memory
    POINTERS = 8  # the address of an array that points to each value
    VALUES = 12  # from here on: the values, then that array


class Replay(IntEnum):
    """A CUDA graph for the lists of launches that have this stream, first kernel and length."""

    STREAM = 0
    KERNEL = 1
    COUNT = 2
    USED = 3  # the state's clock at its last use
    LAUNCHES = 4  # the list that the executable graph now holds
    GRAPH = 5
    EXECUTABLE = 6


class State(IntEnum):
    """A program's handles in one CUDA context."""

    CONTEXT_ID = 1  # unlike a context's address, it is never used again
    CONTEXT = 2
    MODULE = 3
    HAS_POOL = 4  # whether the pool has been told to keep memory between calls
    CLOCK = 5
    LOCK = 6  # a mutex of up to 8 words, which guards the clock and the replays
    REPLAYS = 14
    HANDLES = REPLAYS + MAX_REPLAYS * len(Replay)  # from here on: the kernels, then the constants


CONTEXT_TYPE = f"[{max(Context) + 1} x i64]"
