"""The `loopwright info` command, which describes the machine and the installation."""

import os
import platform
import re
import shlex
import shutil
from importlib import metadata
from typing import Annotated

from typer import Option

from loopwright import cache
from loopwright.version import __version__

_DEVELOPER_EXTRAS = ("dev", "bench", "docs")


def info(
    target: Annotated[str, Option(help='The target to describe; "llvm" is this CPU.')] = "llvm",
) -> None:
    """Show the target, the toolchain, and which extras are installed."""
    import llvmlite.binding as llvm

    from loopwright.autotune.analysis import costs
    from loopwright.autotune.analysis.machine import Machine
    from loopwright.autotune.database.records import Log
    from loopwright.codegen.cuda import nvrtc
    from loopwright.target import Target, gpus

    gpu, described = Target(target).gpu, Target(target).host
    machine = Machine.of(described)
    cpu, cc = described.cpu, (shlex.split(os.environ.get("CC", "")) or ["cc"])[0]
    facts = {
        "version": f"Loopwright {__version__}, Python {platform.python_version()}",
        "target": f"{cpu.name} ({cpu.triple}){', not for this CPU' * (not described.runs_here)}",
        "vectors": f"{described.registers} registers of {described.vector_bytes * 8} bits",
        "caches": ", ".join(f"{size >> 10} KiB" for size in cpu.caches),
        "threads": machine.threads,
        "cost model": costs.source_of(described),
        "LLVM": f"{'.'.join(map(str, llvm.llvm_version_info))} (llvmlite {_version('llvmlite')})",
        "C compiler": shutil.which(cc) or f"{cc} was not found, so libraries cannot be exported",
        "tuning log": Log(None).path,
        "cache": cache.folder() / "code",
    }
    if gpu:
        facts["target"] = f"{gpu.name}, launched from {facts['target']}"
    facts["NVRTC"] = nvrtc.version() or "not installed, so nothing can be compiled for a GPU"
    facts["GPU"] = f"sm_{arch}" if (arch := gpus.present()) else "none"
    for extra, packages in _extras().items():
        missing = [name for name in packages if not _version(name)]
        advice = f"not installed: pip install 'loopwright[{extra}]' adds {', '.join(missing)}"
        facts[f"extra {extra}"] = advice if missing else "installed"
    for label, value in facts.items():
        print(f"{label:<14}{value}")


def _extras() -> dict[str, list[str]]:
    extras: dict[str, list[str]] = {}
    for requirement in metadata.requires("loopwright") or () if _version("loopwright") else ():
        if match := re.match(r"""([\w.-]+).*extra == ["'](.+?)["']""", requirement):
            extras.setdefault(match[2], []).append(match[1])
    return {name: packages for name, packages in extras.items() if name not in _DEVELOPER_EXTRAS}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
