"""The places where kernels run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    kind: str
    id: int = 0

    def __repr__(self) -> str:
        return f"{self.kind}({self.id})"


def cpu(id: int = 0) -> Device:
    """This machine's CPU, with all its cores."""
    return Device("cpu", id)
