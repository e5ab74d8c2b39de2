"""Parses a target string into the numbers that the compiler and the tuner work from."""

from __future__ import annotations

import re
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from loopwright.errors import LoopwrightError
from loopwright.target import cpus, gpus

_EXAMPLE = (
    '"llvm" for this CPU, "cuda" for this GPU, "cuda -arch=sm_90", '
    'or "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"'
)
_OPTIONS = {"llvm": ("mtriple", "mcpu", "mattr", "num-cores"), "cuda": ("arch", "deterministic")}
_LEVELS = ("x86-64", "x86-64-v3", "x86-64-v4")  # those of -mcpu=multi
_MAX_THREADS = 256  # as in `runtime.library`, which may not import this

_entered: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())


class Kind(NamedTuple):
    """A kind of target, whose `name` is "llvm" or "cuda"."""

    name: str


@dataclass(frozen=True, init=False, repr=False)
class Target:
    """A machine: `llvm [-mtriple=] [-mcpu=] [-mattr=] [-num-cores=]`, or an NVIDIA GPU.

    A GPU is `cuda [-arch=] [-deterministic=1]`. With the second option, no sum of floats is atomic,
    so every run rounds alike.

    Plain "llvm" is this CPU, with every feature that it has. Plain "cuda" is this machine's first
    GPU, or sm_80 if it has none. Inside `with target:`, it is the default target. `host` is the CPU
    that launches a GPU's kernels, and is ignored if the target is a CPU.

    A list of CPUs, as in -mcpu=haswell,znver4, gives code with a variant for each. -mcpu=multi runs
    on any x86-64 CPU, and has variants for AVX2 and AVX-512. The variant at this CPU's level is
    tuned for this CPU. If this CPU has more than its level, such as VNNI, it gets its own variant.

    -num-cores is the number of threads that code is scheduled for and runs on, also once it is
    exported. Only a `threads=` argument overrides it.
    """

    text: str
    cpu: cpus.Cpu
    gpu: gpus.Gpu | None
    threads: int | None
    """The value of -num-cores, if it is given."""
    is_deterministic: bool
    """Whether the target is a CPU, or has -deterministic=1."""
    _host: Target | None
    _variants: tuple[Target, ...]

    def __init__(
        self, target: Target | str | None = None, host: Target | str | None = None
    ) -> None:
        given = (_entered.get() or ("llvm",))[-1] if target is None else target
        text = given.text if isinstance(given, Target) else given
        kind = text.split()[0] if isinstance(text, str) and text.split() else None
        if kind not in _OPTIONS:
            raise LoopwrightError(f"unknown target {text!r}. Use {_EXAMPLE}.")
        if host is None and isinstance(given, Target):
            host = given._host
        launcher = Target(host or "llvm") if host or kind == "cuda" else None
        options = _options(text)
        if launcher and launcher.gpu:
            raise LoopwrightError(f'the host must be a CPU, such as "llvm", got "{launcher}".')
        gpu = gpus.named(options.get("arch")) if kind == "cuda" else None
        object.__setattr__(self, "text", " ".join(text.split()))
        object.__setattr__(self, "gpu", gpu)
        object.__setattr__(self, "threads", _threads(options))
        object.__setattr__(self, "is_deterministic", not gpu or _is_deterministic(options))
        object.__setattr__(self, "_host", launcher if gpu else None)
        object.__setattr__(self, "_variants", _variants(options))
        like = self._host or next(reversed(self._variants), None)
        object.__setattr__(self, "cpu", like.cpu if like else _describe(options))

    def __enter__(self) -> Target:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    @staticmethod
    def current() -> Target | None:
        """Returns the target of the innermost `with target:` block, or None."""
        return next(reversed(_entered.get()), None)

    @property
    def kind(self) -> Kind:
        """The kind of target. `target.kind.name` is "llvm" or "cuda", as in TVM."""
        return Kind("cuda" if self.gpu else "llvm")

    @property
    def keys(self) -> tuple[str, ...]:
        """TVM's names for its family: ("cpu",), or ("cuda", "gpu")."""
        return ("cuda", "gpu") if self.gpu else ("cpu",)

    @property
    def host(self) -> Target:
        """The CPU that launches a GPU's kernels. For a CPU, it is the target itself."""
        return self._host or self

    @property
    def variants(self) -> tuple[Target, ...]:
        """One target for each of its CPUs, the most capable first. `self.cpu` is the last one's."""
        return self._variants or (self,)

    @property
    def best_here(self) -> Target:
        """The most capable variant that this machine can run, or else the last."""
        return next((x for x in self.variants[:-1] if x.runs_here), self.variants[-1])

    @property
    def vector_bytes(self) -> int:
        """The width in bytes of a vector register, or of a GPU's widest load."""
        features = () if self.gpu else self.cpu.vector_features
        return 64 if "avx512f" in features else 32 if "avx" in features else 16

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.cpu.arch == "aarch64" or self.vector_bytes == 64 else 16

    @property
    def has_fma(self) -> bool:
        """Whether the CPU has a fused multiply-add."""
        return self.cpu.arch == "aarch64" or "fma" in self.cpu.vector_features

    @property
    def converts_float16(self) -> bool:
        """Whether it has instructions to convert between float16 and float32."""
        return bool(self.gpu) or self.cpu.arch == "aarch64" or "f16c" in self.cpu.vector_features

    @property
    def runs_here(self) -> bool:
        """Whether this machine can run its code."""
        host = cpus.host()
        is_ours = self.cpu.arch == host.arch and self.cpu.vector_features <= host.vector_features
        return is_ours and (self.gpu is None or self.gpu.arch <= gpus.present())

    @property
    def key(self) -> str:
        """The name under which tuning records are stored, such as "x86_64 znver3 256"."""
        if self.gpu:
            return f"cuda {self.gpu.name}"
        return f"{self.cpu.arch} {self.cpu.name} {self.vector_bytes * 8}"

    @property
    def identity(self) -> tuple[object, ...]:
        """Everything about it that generated code depends on, for use in a cache key."""
        cpu = self.cpu
        host = cpu.triple, cpu.name, cpu.features, sorted(cpu.vector_features), cpu.caches
        return *host, self.gpu, self.is_deterministic

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Target({self.text!r})"


def are_alike(key: str, other: str) -> bool:
    """Whether two CPUs' `Target.key` agree in architecture and vector width, whatever the model."""
    return key.split()[::2] == other.split()[::2]


def _options(text: str) -> dict[str, str]:
    kind, *words = re.sub(r"(?<= -num-cores) +(?=\d)", "=", text).split()  # TVM allows a space
    options, known = {}, _OPTIONS[kind]
    for word in words:
        if not (match := re.fullmatch(rf"-({'|'.join(known)})=([\w.,+-]+)", word, re.ASCII)):
            raise LoopwrightError(
                f"cannot read {word!r} in the target {text!r}. "
                f"The options are: {', '.join(f'-{name}=' for name in known)}."
            )
        options[match[1]] = match[2]
    return options


def _threads(options: dict[str, str]) -> int | None:
    if (text := options.get("num-cores")) is None:
        return None
    if not (re.fullmatch(r"\d{1,3}", text) and 1 <= int(text) <= _MAX_THREADS):
        raise LoopwrightError(
            f"-num-cores must be a number from 1 to {_MAX_THREADS}, got {text!r}."
        )
    return int(text)


def _is_deterministic(options: dict[str, str]) -> bool:
    if (text := options.get("deterministic", "0")) not in ("0", "1"):
        raise LoopwrightError(f"-deterministic must be 0 or 1, got {text!r}.")
    return text == "1"


def _variants(options: dict[str, str]) -> tuple[Target, ...]:
    names = options.get("mcpu", "")
    if names == "multi":
        options = {"mtriple": "x86_64-linux-gnu"} | options
        names = ",".join(_multi(options))
    if "," not in names:
        return ()
    if "multi" in names.split(","):
        raise LoopwrightError(f"multi cannot be in a list. It stands for {','.join(_LEVELS)}.")
    words = (
        " ".join(f"-{k}={v}" for k, v in (options | {"mcpu": x}).items()) for x in names.split(",")
    )
    # A CPU that has all of another's features, and more, comes before it.
    targets = sorted(
        (Target(f"llvm {x}") for x in words), key=lambda x: -len(x.cpu.vector_features)
    )
    if len({x.cpu.vector_features for x in targets}) < len(targets):
        raise LoopwrightError(
            f"two of {names} have the same instructions, so a library could not pick one."
        )
    return tuple(targets)


def _multi(options: dict[str, str]) -> list[str]:
    """Returns the CPUs of -mcpu=multi: the levels, and this CPU if it is at one of them.

    This CPU replaces its level, unless it has more. Other CPUs still need the plain level then.
    """
    host, names = cpus.host(), []
    for level in (_describe(options | {"mcpu": name}) for name in _LEVELS):
        differences = level.vector_features ^ host.vector_features
        is_ours = level.arch == host.arch and differences <= cpus.X86_EXTENSIONS
        if not (is_ours and host.vector_features <= level.vector_features):
            names.append(level.name)
        if is_ours:
            names.append("native")
    return names


def _describe(options: dict[str, str]) -> cpus.Cpu:
    host = cpus.host()
    triple = options.get("mtriple", host.triple)
    arch = cpus.arch_of(triple)
    if arch not in cpus.BASELINES:
        raise LoopwrightError(
            f"cannot compile for {triple}: only x86_64 and aarch64 are supported."
        )
    name = options.get("mcpu", cpus.BASELINES[arch] if "mtriple" in options else "native")
    extra = options.get("mattr", "")
    if name != "native":
        return cpus.named(triple, name, extra)
    if arch != host.arch:
        raise LoopwrightError(f"-mcpu=native means this CPU, which is not {arch}.")
    return cpus.named(triple, host.name, f"{host.features},{extra}") if extra else host
