"""NVIDIA's architectures, and the limits that a kernel must keep to."""

from __future__ import annotations

from ctypes import c_int
from math import ceil
from typing import NamedTuple

from loopwright import libcuda
from loopwright.errors import LoopwrightError

WARP = 32
MAX_THREADS = 1024  # in a block
MAX_EXTENTS = {
    "blockIdx.x": 2**31 - 1,
    "blockIdx.y": 65535,
    "blockIdx.z": 65535,
    "threadIdx.x": 1024,
    "threadIdx.y": 1024,
    "threadIdx.z": 64,
}
STATIC_SHARED_BYTES = 48 << 10  # more than this must be dynamic shared memory
MAX_LOCAL_BYTES = 512 << 10  # of one thread

_REGISTER_FILE = 65536
_MAJOR, _MINOR = 75, 76  # the driver's numbers for these attributes of a device


class Gpu(NamedTuple):
    """A GPU architecture. The last four fields are a typical card's, and only guide estimates."""

    arch: int  # 90 for sm_90
    shared_bytes: int  # the most that one block can have
    multiprocessors: int
    lanes: int  # float32 multiply-adds that one multiprocessor starts in a cycle
    bytes_per_cycle: int  # the memory bandwidth of the whole card
    matrix_lanes: int  # multiply-adds of halves that `mma.sync` starts in a cycle, likewise

    @property
    def name(self) -> str:
        return f"sm_{self.arch}"

    @property
    def has_async_copies(self) -> bool:
        return self.arch >= 80

    @property
    def has_warpgroups(self) -> bool:
        """Whether it has `wgmma`, which no later architecture does."""
        return self.arch == 90

    @property
    def has_tile_copies(self) -> bool:
        """Whether to use TMA. Later architectures have it too, but it is untried on them."""
        return self.arch == 90


_KNOWN = (
    Gpu(75, 64 << 10, 40, 64, 200, 512),
    Gpu(80, 163 << 10, 108, 64, 1100, 1024),
    Gpu(86, 99 << 10, 82, 128, 500, 512),
    Gpu(87, 163 << 10, 16, 128, 150, 1024),
    Gpu(89, 99 << 10, 128, 128, 400, 512),
    Gpu(90, 227 << 10, 132, 128, 1700, 1300),
    Gpu(100, 227 << 10, 148, 128, 3800, 1300),
    Gpu(103, 227 << 10, 148, 128, 3800, 1300),
    Gpu(110, 227 << 10, 20, 128, 170, 1024),
    Gpu(120, 99 << 10, 170, 128, 700, 512),
    Gpu(121, 99 << 10, 48, 128, 110, 512),
)
_WITHOUT_A_GPU = "sm_80"  # its PTX runs on everything later


def named(name: str | None) -> Gpu:
    """Returns the architecture `name`. None picks the best for GPU 0, or sm_80 without a GPU."""
    if name is None:
        if not (here := present()):
            return named(_WITHOUT_A_GPU)
        return next((x for x in reversed(_KNOWN) if x.arch <= here), None) or named(f"sm_{here}")
    for gpu in _KNOWN:
        if gpu.name == name:
            return gpu
    known = ", ".join(gpu.name for gpu in _KNOWN)
    raise LoopwrightError(f"cannot compile for {name}. The architectures are: {known}.")


def resident_blocks(registers: int, threads: int) -> int:
    """Returns how many blocks a multiprocessor has registers for. It gives them out in eights."""
    return _REGISTER_FILE // (ceil(max(registers, 1) / 8) * 8 * ceil(threads / WARP) * WARP)


def present() -> int:
    """Returns the architecture of this machine's first GPU, such as 90, or 0 if there is none."""
    if not libcuda.device_count():
        return 0
    major, minor = (libcuda.fetch(c_int, "cuDeviceGetAttribute", x, 0) for x in (_MAJOR, _MINOR))
    return 10 * major + minor
