"""Builds the wheel, and uses it as a newcomer would, in a fresh environment for each interpreter.

    python tools/check_wheel.py python3.11 python3.12 python3.13

With no argument it takes the interpreter that runs it. It needs pip's index and a C compiler.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]

# This is appended to the README's example, and uses its variables.
LOAD_AND_CALL = """
import sys
import loopwright as lw

assert lw.__file__.startswith(sys.prefix), lw.__file__
a, b = np.random.default_rng(0).integers(-4, 5, (2, *c.shape)).astype(np.float32)
np.testing.assert_array_equal(lw.runtime.load_module("libmatmul.so")(a, b), a @ b)
"""

KERNELS = """
from loopwright import te

def doubled(size):
    A = te.placeholder((size,), name="A")
    return [A, te.compute((size,), lambda i: A[i] * 2, name="B")]
"""

COMMANDS = (
    "info",
    "tune kernels.py:doubled 3 --trials 2 --log log.jsonl",
    "log list log.jsonl",
    "report log.jsonl",
    "export kernels.py:doubled 3 --log log.jsonl --strict -o libdoubled.so",
)

MAIN = """
#include "libdoubled.h"

int main(void) {
    float a[] = {1, 2, 3}, b[3];
    return doubled(a, b) != LOOPWRIGHT_OK || b[0] != 2 || b[1] != 4 || b[2] != 6;
}
"""

# mypy --strict reports an ignore that is not needed, so each of those lines must be an error.
TYPED = """
from typing import assert_type

import loopwright as lw
from loopwright import autotune, ops, te
from loopwright.driver import CompiledModule

A = te.placeholder((8, 8), name="A")
k = te.reduce_axis((0, 8), name="k")
C = te.compute((8, 8), lambda i, j: te.sum(A[i, k] * A[k, j], axis=k))
assert_type(A, te.Tensor)
assert_type(ops.softmax(C), te.Tensor)

s = te.create_schedule(C.op)
outer, inner = s[C].split(C.op.axis[0], factor=4)
s[C].parallel(outer)
s[C].vectorize(ops.softmax(C).op.axis[0])
assert_type(lw.build(s, [A, C]), CompiledModule)
assert_type(lw.compile([A, C]), CompiledModule)
assert_type(autotune.tune([A, C], seconds=1).seconds, float)

lw.build(s, [A, C], name=3)  # type: ignore[arg-type]
autotune.tune([A, C], search="best")  # type: ignore[arg-type]
s[C].paralel(outer)  # type: ignore[attr-defined]
"""

# It prints a program that reveals the type of every public name.
REVEALING = """
import loopwright as lw

print("import loopwright")
for module in (lw, lw.te, lw.ops, lw.autotune, lw.runtime, lw.graph):
    for name in module.__all__:
        print(f"reveal_type({module.__name__}.{name})")
"""


def run(*words, folder):
    """Runs a command, isolated from the clone and the user's cache, and returns its output."""
    env = {key: x for key, x in os.environ.items() if key not in ("PYTHONPATH", "MYPYPATH")}
    env["LOOPWRIGHT_CACHE_DIR"] = str(folder / "cache")
    done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"failed: {' '.join(map(str, words))}\n{done.stdout}{done.stderr}")
    return done.stdout


def build_wheel(folder):
    """Builds the wheel from a copy, as leftovers of earlier builds could hide a missing file."""
    source = folder / "source"
    package = shutil.copytree(
        ROOT / "loopwright", source / "loopwright", ignore=shutil.ignore_patterns("__pycache__")
    )
    files = {x.relative_to(source).as_posix() for x in package.rglob("*") if x.is_file()}
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, folder=folder)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        if missing := files - set(archive.namelist()):
            sys.exit(f"the wheel lacks {', '.join(sorted(missing))}")
    return wheel


def check_example(scripts, folder):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    brief = re.sub(r"seconds=\d+", "seconds=2", example)
    (folder / "example.py").write_text(brief + LOAD_AND_CALL)
    run(scripts / "python", "-W", "error", "example.py", folder=folder)


def check_command(scripts, folder):
    (folder / "kernels.py").write_text(KERNELS)
    (folder / "main.c").write_text(MAIN)
    for words in COMMANDS:
        run(scripts / "loopwright", *words.split(), folder=folder)
    run("cc", "main.c", "./libdoubled.so", "-o", "main", folder=folder)
    run("./main", folder=folder)


def check_types(scripts, folder):
    revealing = run(scripts / "python", "-c", REVEALING, folder=folder)
    (folder / "names.py").write_text(revealing)
    (folder / "typed.py").write_text(TYPED)
    run(scripts / "python", "-m", "pip", "install", "mypy", folder=folder)
    run(scripts / "mypy", "--strict", "typed.py", folder=folder)
    printed = run(scripts / "mypy", "--strict", "names.py", folder=folder)
    types = re.findall(r'Revealed type is "(.*)"', printed)
    pairs = zip(re.findall(r"\((.*)\)", revealing), types, strict=True)
    if vague := [name for name, x in pairs if x.removeprefix("builtins.") in ("Any", "object")]:
        sys.exit(f"mypy knows no type of {', '.join(vague)}")


def main(interpreters):
    found = [shutil.which(name) or sys.exit(f"there is no {name}") for name in interpreters]
    with tempfile.TemporaryDirectory(prefix="loopwright-wheel-") as temporary:
        wheel = build_wheel(Path(temporary))
        for n, interpreter in enumerate(found):
            (folder := Path(temporary, str(n))).mkdir()
            run(Path(interpreter).absolute(), "-m", "venv", "venv", folder=folder)
            scripts = folder / "venv" / "bin"
            run(scripts / "python", "-m", "pip", "install", wheel, folder=folder)
            version = run(scripts / "python", "--version", folder=folder).strip()
            for check in (check_example, check_command, check_types):
                check(scripts, folder)
                print(f"{version}: {check.__name__.removeprefix('check_')} passed", flush=True)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main(sys.argv[1:] or [sys.executable])
