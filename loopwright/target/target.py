"""Parses a target string into the numbers that the compiler and the tuner work from."""

from __future__ import annotations

import re
from dataclasses import dataclass

from loopwright.errors import LoopwrightError
from loopwright.target import cpus

_EXAMPLE = '"llvm" for this CPU, or "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"'
_BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}


@dataclass(frozen=True, init=False, repr=False)
class Target:
    """A machine to compile for, given as "llvm [-mtriple=...] [-mcpu=...] [-mattr=...]".

    Plain "llvm" is this CPU, with every feature that it has.
    """

    text: str
    cpu: cpus.Cpu

    def __init__(self, target: Target | str | None = "llvm") -> None:
        text = "llvm" if target is None else target.text if isinstance(target, Target) else target
        if not isinstance(text, str) or text.split()[:1] != ["llvm"]:
            raise LoopwrightError(f"unknown target {text!r}. Use {_EXAMPLE}.")
        object.__setattr__(self, "text", " ".join(text.split()))
        object.__setattr__(self, "cpu", _describe(_options(text)))

    @property
    def vector_bytes(self) -> int:
        features = self.cpu.vector_features
        return 64 if "avx512f" in features else 32 if "avx" in features else 16

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 32 if self.cpu.arch == "aarch64" or self.vector_bytes == 64 else 16

    @property
    def has_fma(self) -> bool:
        return self.cpu.arch == "aarch64" or "fma" in self.cpu.vector_features

    @property
    def runs_here(self) -> bool:
        host = cpus.host()
        return self.cpu.arch == host.arch and self.cpu.vector_features <= host.vector_features

    @property
    def key(self) -> str:
        """Tells apart the machines that need different tuning records."""
        return f"{self.cpu.arch} {self.cpu.name} {self.vector_bytes * 8}"

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Target({self.text!r})"


def _options(text: str) -> dict[str, str]:
    options = {}
    for word in text.split()[1:]:
        if not (match := re.fullmatch(r"-(mtriple|mcpu|mattr)=([\w.,+-]+)", word, re.ASCII)):
            raise LoopwrightError(
                f"cannot read {word!r} in the target {text!r}. "
                "The options are -mtriple=, -mcpu= and -mattr=."
            )
        options[match[1]] = match[2]
    return options


def _describe(options: dict[str, str]) -> cpus.Cpu:
    host = cpus.host()
    triple = options.get("mtriple", host.triple)
    arch = cpus.arch_of(triple)
    if arch not in _BASELINES:
        raise LoopwrightError(
            f"cannot compile for {triple}: only x86_64 and aarch64 are supported."
        )
    name = options.get("mcpu", _BASELINES[arch] if "mtriple" in options else "native")
    extra = options.get("mattr", "")
    if name != "native":
        return cpus.named(triple, name, extra)
    if arch != host.arch:
        raise LoopwrightError(f"-mcpu=native means this CPU, which is not {arch}.")
    return cpus.named(triple, host.name, f"{host.features},{extra}") if extra else host
