"""Gathers what a GPU host with no network needs to test and benchmark Loopwright, in one folder.

    python -m tools.gpu_bundle --python python3.12 --output build/gpu

On the host, `python3 build/gpu` then runs it all: see `tools/gpu_host.py`. PyCUDA is compiled
here, so this machine must have the host's kind of CPU, and a C library that is no newer.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.install_pycuda import configured_source

ROOT = Path(__file__).parents[1]
COPIED = ("tests", "benchmarks", "tutorials", "pyproject.toml")
GLIBC = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux_2_17", "manylinux2014")

# What a host that is set up for PyTorch lacks. NVRTC looks for the headers of the last two in one
# folder, so the runtime comes along although the host has it.
LACKING = (
    "pytools",
    "siphash24",
    "mako",
    "platformdirs",
    "llvmlite>=0.50",
    "nvidia-cuda-crt==13.0.*",
    "nvidia-cuda-runtime==13.0.*",
)
# What such a host already has, besides Loopwright's own requirements. `--all` adds these.
USUAL = (
    "cuda-bindings==13.0.*",
    "cuda-pathfinder",
    "nvidia-cuda-nvrtc==13.0.*",
    "nvidia-nvjitlink==13.0.*",
    "hypothesis",
    "onnx",
    "onnxruntime",
    "onnxscript",
    "pytest",
    "pytest-xdist",
    "torch==2.13.0",
    "transformers",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default="python3.12", help="the host's version, installed here")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu")
    parser.add_argument("--all", action="store_true", help="for a host with no packages at all")
    options = parser.parse_args()
    if not (python := shutil.which(options.python)):
        parser.error(f"{options.python} was not found. Name the host's version with --python.")
    output = options.output.resolve()
    if output.exists() and any(output.iterdir()) and not (output / "wheels").is_dir():
        parser.error(f"{output} has other files in it. Name an empty folder, or an earlier bundle.")
    with tempfile.TemporaryDirectory() as temporary:
        gather_wheels(python, wheels := Path(temporary, "wheels"), Path(temporary), options.all)
        for source in (wheels, *(ROOT / name for name in COPIED)):
            replace(output / source.name, source)
    shutil.copy(ROOT / "tools" / "gpu_host.py", output / "__main__.py")
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    print(f"Copy {output} ({size / 1e6:.0f} MB) to the host, and run: python3 {output.name}")


def gather_wheels(python, wheels, scratch, is_all):
    def pip(*words):
        subprocess.run([sys.executable, "-m", "pip", "--python", python, "-q", *words], check=True)

    # From a copy, since a build in place would pick up what an earlier one left behind.
    for name in ("loopwright", "setup.cfg", "pyproject.toml", "README.md"):
        replace(scratch / "project" / name, ROOT / name)
    pip("wheel", "--no-deps", "-w", wheels, scratch / "project", configured_source(scratch))
    download = ["download", "--only-binary=:all:", "--dest", wheels]
    if is_all:
        pip(*download, *wheels.iterdir(), *LACKING, *USUAL)
    else:
        platforms = (f"--platform={glibc}_{platform.machine()}" for glibc in GLIBC)
        pip(*download, "--no-deps", *platforms, *LACKING)


def replace(target, source):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, target)


if __name__ == "__main__":
    main()
