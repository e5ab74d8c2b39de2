"""Installs a bundle's wheels on a GPU host, with no network, and tests and benchmarks Loopwright.

    python3 BUNDLE [smoke] [tests] [sanitizer] [benchmark] [--report FOLDER]

`tools/gpu_bundle.py` makes the bundle, with this file as its `__main__.py`. In a checkout,
`python3 tools/gpu_host.py --wheels BUNDLE/wheels` tests the checkout's own code. Either way, this
needs only the standard library and pip, and changes none of the host's packages.
"""

import argparse
import hashlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import venv
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
TREE = HERE if (HERE / "tests").is_dir() else HERE.parent
PARTS = ("smoke", "tests", "sanitizer", "benchmark")
SECONDS, GRACE = 450, 20  # for a part to run, and then to say what it has found
MOST_WORKERS = 12

DESCRIBE = """
import loopwright as lw, pycuda, sys, torch
from loopwright.codegen.cuda import nvrtc
from loopwright.target import gpus
arch = gpus.present()
print(f"Loopwright {lw.__version__}, Python {sys.version.split()[0]}, PyTorch {torch.__version__},",
      f"PyCUDA {pycuda.VERSION_TEXT}, NVRTC {nvrtc.version()},", f"sm_{arch}" if arch else "no GPU")
"""
BUILD_STAND_IN = """
import json, pathlib, sys
from tests.cuda import stand_in
print(json.dumps(stand_in.build(pathlib.Path(sys.argv[1]))))
"""


def main():
    options = parse_options()
    report = options.report.resolve()
    report.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the part is ended too
    python = install(sorted(options.wheels.glob("*.whl")), options.env.resolve())
    with tempfile.TemporaryDirectory() as scratch, (report / "report.md").open("a", 1) as summary:
        # A scratch cache, so that the user's tuning log and cache play no part.
        settings = {"PYTHONUNBUFFERED": "1", "LOOPWRIGHT_CACHE_DIR": f"{scratch}/cache"}
        env = driver_env = os.environ | settings
        if options.stand_in:
            command = [python, "-c", BUILD_STAND_IN, scratch]
            driver_env = env | json.loads(subprocess.check_output(command, cwd=TREE, env=env))
        print(f"\n## {time.ctime()}\n\n{describe(python, driver_env)}\n", file=summary)
        print("| part | result | seconds | last line |\n|---|---|--:|---|", file=summary)
        results = []
        for part in (x for x in PARTS if x in (options.parts or PARTS)):
            start, log = time.monotonic(), report / f"{part}.log"
            commands = commands_of(part, python, report, options.stand_in)
            results.append(run_part(commands, driver_env if part == "benchmark" else env, log))
            last = log.read_text(errors="replace").strip().rpartition("\n")[2].strip("= ")
            cells = part, results[-1], f"{time.monotonic() - start:.0f}", last.replace("|", "/")
            print(f"| {' | '.join(cells)} |", file=summary)
    print((report / "report.md").read_text())
    sys.exit(any(result != "passed" for result in results))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; the default is all")
    parser.add_argument("--report", type=Path, default=Path("gpu-report"), help="a folder")
    parser.add_argument("--wheels", type=Path, default=HERE / "wheels")
    parser.add_argument("--env", type=Path, default=TREE / ".venv-gpu", help="where to install")
    parser.add_argument("--stand-in", action="store_true", help="rehearse with no GPU")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"no part is named {unknown[0]}. The parts are: {', '.join(PARTS)}.")
    if not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} has no wheels. `make gpu-bundle` gathers them.")
    return options


def install(wheels, folder):
    """Returns the Python of a venv that has the wheels, and falls back on the host's packages."""
    digest = hashlib.sha256(sys.prefix.encode() + b"".join(map(Path.read_bytes, wheels)))
    folder /= digest.hexdigest()[:12]
    python, mark = folder / "bin" / "python", folder / "installed"
    if not mark.exists():
        venv.create(folder, system_site_packages=True, clear=True, symlinks=True)
        # As a prefix and not a path, since that is where NVIDIA's packages look for each other.
        host, prefixes = repr(sys.prefix), "site.PREFIXES"
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        line = f"import site; {host} in {prefixes} or {prefixes}.insert(0, {host})\n"
        (packages / "host.pth").write_text(line)
        flags = ["--quiet", "--no-index", "--no-deps", "--ignore-installed"]
        if subprocess.run([python, "-m", "pip", "install", *flags, *wheels]).returncode:
            sys.exit("The wheels did not install. Is the bundle for this version of Python?")
        mark.touch()
    return python


def describe(python, env):
    done = subprocess.run([python, "-c", DESCRIBE], cwd=TREE, env=env, capture_output=True)
    return (done.stdout or done.stderr).decode(errors="replace").strip().rpartition("\n")[2]


def commands_of(part, python, report, is_stand_in):
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    # A host's other packages may warn, and may bring plugins of their own.
    pytest = [python, "-m", "pytest", "tests/cuda", "-v", "--tb=short", "-W", "default"]
    pytest += ["-p", "no:cacheprovider", f"-n{workers}", "--max-worker-restart=50"]
    pytest += [] if is_stand_in else ["--gpu"]
    if part == "smoke":
        return [[*pytest, "-m", "smoke"]]
    if part == "tests":
        return [pytest]
    if part == "benchmark":
        benchmark = [python, "-m", "benchmarks.gpu", "--report", report / "benchmark.md"]
        return [benchmark + ["--rehearse"] * is_stand_in]
    if is_stand_in:  # the stand-in driver already runs each kernel under sanitizers
        return [[*pytest, "-m", "sanitized"]]
    # Loading a cubin is allowed to fail, as the PTX is tried next.
    flags = ["--error-exitcode=1", "--report-api-errors=no", "--target-processes=all"]
    return [
        ["compute-sanitizer", f"--tool={tool}", *flags, *pytest, "-m", "sanitized"]
        for tool in ("memcheck", "racecheck")
    ]


def run_part(commands, env, log):
    """Runs each command in its share of the part's time, and returns the worst result."""
    with log.open("wb", 0) as file:
        share = (SECONDS + GRACE) / len(commands) - GRACE
        results = [run(command, env, file, share) for command in commands]
    return next((result for result in results if result != "passed"), "passed")


def run(command, env, log, seconds):
    def show(text):
        log.write(text)
        sys.stdout.buffer.write(text)
        sys.stdout.buffer.flush()

    def send(number):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    show(f"$ {' '.join(map(str, command))}\n".encode())
    try:
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        process = subprocess.Popen(command, cwd=TREE, env=env, start_new_session=True, **pipes)
    except OSError as error:
        show(f"{error}\n".encode())
        return "failed"
    reader = threading.Thread(target=lambda: list(map(show, process.stdout)), daemon=True)
    reader.start()
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        process.send_signal(signal.SIGINT)  # at which it prints what it has found so far
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        send(signal.SIGKILL)
        reader.join(2)


if __name__ == "__main__":
    main()
