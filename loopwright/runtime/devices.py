"""The devices that kernels run on: the CPU, and each GPU."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loopwright import libcuda
from loopwright.errors import LoopwrightError
from loopwright.runtime import streams
from loopwright.runtime.gpu import Stream

if TYPE_CHECKING:
    from loopwright.target import Target

_KINDS = {"cpu": "cpu", "llvm": "cpu", "cuda": "cuda"}

_entered: ContextVar[tuple[Device, ...]] = ContextVar("devices", default=())


@dataclass(frozen=True)
class Device:
    """A CPU or a GPU. Inside `with device:`, the operations of `loopwright.numpy` run on it."""

    kind: str
    id: int = 0

    @property
    def exist(self) -> bool:
        """Whether this machine has the device."""
        return self.kind == "cpu" or self.id in range(libcuda.device_count())

    def sync(self) -> None:
        """Waits for the work queued on a GPU. On a CPU, calls are synchronous already."""
        if self.kind == "cuda":
            streams.wait_for_device(self.id)

    def create_stream(self) -> Stream:
        """Returns a new stream on this GPU, for a call's `stream=`."""
        if self.kind != "cuda":
            raise LoopwrightError(f"only a GPU has streams, and this is {self}.")
        return Stream(self.id)

    def __enter__(self) -> Device:
        if self.kind == "cuda":
            libcuda.require_device(self.id)
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __repr__(self) -> str:
        return f"{self.kind}({self.id})"


def current_gpu() -> Device | None:
    """Returns the device of the innermost `with device:` block if it is a GPU, or else None."""
    entered = _entered.get()
    return entered[-1] if entered and entered[-1].kind == "cuda" else None


def cpu(id: int = 0) -> Device:
    """Returns this machine's CPU, with all its cores."""
    return Device("cpu", id)


def cuda(id: int = 0) -> Device:
    """Returns one of this machine's NVIDIA GPUs."""
    return Device("cuda", id)


def device(kind: Device | Target | str, id: int = 0) -> Device:
    """Returns the device of a kind, such as "cpu", or the one that runs code for a target."""
    if isinstance(kind, Device):
        return kind
    name = str(kind).strip().partition(" ")[0]
    if name not in _KINDS:
        raise LoopwrightError(f"unknown device {kind!r}. Use one of: {', '.join(_KINDS)}.")
    return Device(_KINDS[name], id)
