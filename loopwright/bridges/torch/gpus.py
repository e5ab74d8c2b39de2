"""Runs a subgraph on CUDA tensors: in place, on PyTorch's current stream, in PyTorch's memory.

The results and the arena come from the caching allocator, on the stream that the kernels run on.
So the allocator may hand out their memory again as soon as Python drops them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from ctypes import c_int
from typing import Any

import torch

from loopwright import libcuda
from loopwright.bridges.torch.layouts import Layout
from loopwright.bridges.torch.memory import blocks_at, conforming, finished
from loopwright.bridges.torch.symbols import RECENT_SIZES, evaluator
from loopwright.errors import LoopwrightError
from loopwright.graph.runtime.bare import BareSegment
from loopwright.ir.sizes import Symbol
from loopwright.target import Target

_OLDEST_CUDA = 13


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Returns why the operators on a device must stay in PyTorch, or None if they compile."""
    if device.type == "cpu":
        return None
    if not is_gpu(device) or torch.version.hip:
        return f"a tensor is on {device.type}, not on the CPU or an NVIDIA GPU"
    from loopwright.codegen.cuda import nvrtc  # so that a model on a CPU does not pay for it

    if int((nvrtc.version() or "0").partition(".")[0]) < _OLDEST_CUDA:
        return f"compiling for a GPU needs NVRTC {_OLDEST_CUDA}: pip install 'loopwright[nvrtc]'"
    try:
        if libcuda.fetch(c_int, "cuDriverGetVersion") < 1000 * _OLDEST_CUDA:
            return f"the GPU's driver is for a CUDA before {_OLDEST_CUDA}"
        target_for(device, None)
    except LoopwrightError as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None


def target_for(device: torch.device, given: Target | str | None) -> Target:
    """Returns the option `target` if it names a GPU's architecture, and otherwise the device's.

    It is deterministic if PyTorch has been told to be.
    """
    text = target.text if given is not None and (target := Target(given)).gpu else "cuda"
    is_other = device.index and _architecture(device.index) != _architecture(0)
    if is_other and "-arch=" not in text:
        text += f" -arch={_architecture(device.index)}"
    return Target(text + " -deterministic=1" * torch.are_deterministic_algorithms_enabled())


def _architecture(index: int) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(index))


def caller(
    segment: BareSegment,
    inputs: Sequence[Layout],
    outputs: Sequence[Layout],
    symbols: Sequence[Symbol],
) -> Callable[..., list[torch.Tensor]]:
    """Returns a function of the symbols' values and the inputs, which queues the segment."""
    device, count = outputs[0].device, len(inputs)
    arena = Layout((segment.arena_bytes,), (1,), torch.uint8)
    blocks = blocks_at([x._replace(device=device) for x in (*inputs, *outputs, arena)], symbols)
    values = evaluator(segment.sizes, symbols)

    @functools.lru_cache(RECENT_SIZES)
    def prepared(sizes: tuple[int, ...]) -> tuple[Any, ...]:
        made = blocks(sizes)
        return made[:count], made[count:], values(sizes)

    def subgraph(sizes: tuple[int, ...], *tensors: torch.Tensor) -> list[torch.Tensor]:
        read, written, numbers = prepared(sizes)
        results = [x.allocated() for x in written]
        _launch(segment, [*map(conforming, tensors, read), *results], numbers, device)
        return list(map(finished, results[:-1], written))

    return subgraph


def _launch(
    segment: BareSegment, tensors: list[torch.Tensor], sizes: Sequence[int], device: torch.device
) -> None:
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    segment([*map(torch.Tensor.data_ptr, tensors), *sizes], device.index, stream)
