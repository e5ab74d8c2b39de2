"""What the manual mentions exists: names, their parameters, files, commands, flags and extras."""

import configparser
import functools
import inspect
import pkgutil
import re
from importlib import import_module

import pytest
import typer.main

import loopwright as lw
from loopwright import cli
from tests.support import ROOT
from tools.manual.blocks import PAGES, blocks

pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

PREFIXES = {
    **dict.fromkeys(("loopwright", "lw", "tvm"), "loopwright"),
    **{name: f"loopwright.{name}" for name in ("te", "ops", "autotune", "ir", "bridges")},
    "G": "loopwright.graph",
    "np": "loopwright.numpy",
    "cfg": "loopwright.autotune.Config",
}
SCHEDULE = lw.te.create_schedule(lw.te.compute((1,), lambda i: i))
OBJECTS = {"s": SCHEDULE, "s[T]": SCHEDULE.stages[0]}


def spans(page):
    """The code in the page's prose, and the lines of its blocks that do not run."""
    text = page.read_text()
    unrun = "".join(block.code for block in blocks(text) if block.excuse).replace("\\\n", "")
    prose = re.sub(r"^```.*?^```", "", text, flags=re.M | re.S)
    return [*re.findall(r"`([^`]+)`", prose), *unrun.splitlines()]


@functools.cache
def files():
    folders = ("loopwright", "tests", "tools", "tutorials", "benchmarks", "docs", ".ci")
    paths = (path for folder in folders for path in [ROOT / folder, *(ROOT / folder).rglob("*")])
    return [f"/{path.relative_to(ROOT)}{'/' * path.is_dir()}" for path in paths]


def test_names_and_their_parameters_exist(page):
    for span in spans(page):
        found = re.fullmatch(r"(s\[T\]|\w+)((?:\.\w+)+)(?:\((.*)\))?", span, re.S)
        if found and found[1] in PREFIXES | OBJECTS:
            value = resolved(found[1], found[2])
            if keywords := re.findall(r"\b(\w+)=(?!=)", found[3] or ""):
                inspect.signature(value).bind_partial(**dict.fromkeys(keywords))


def resolved(prefix, path):
    if prefix in OBJECTS:
        return functools.reduce(getattr, path.split(".")[1:], OBJECTS[prefix])
    return pkgutil.resolve_name(PREFIXES[prefix] + path)


def test_files_exist(page):
    pattern = r"\w[\w./]*(\.py|\.ll|\.cuh|/)|(tests|docs|\.ci)/[\w./]+"
    for name in (x for x in spans(page) if re.fullmatch(pattern, x)):
        assert any(path.endswith((f"/{name}", f"/{name}/")) for path in files()), name


def test_links_lead_to_files(page):
    for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
        assert (page.parent / link).exists(), link


def test_commands_and_their_flags_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    for span in spans(page):
        match span.split():
            case ["make", target, *_]:
                assert target in targets or page.name == "CHANGELOG.md"  # which names old ones
            case ["pip", "install", package, *_]:
                extras = re.findall(r"\w+", package.partition("[")[2])
                assert set(extras) <= set(setup["options.extras_require"])
            case ["dask", role, *words]:
                assert_takes(import_module(f"distributed.cli.dask_{role}").main, words)
            case ["loopwright", *words] if words:
                command = typer.main.get_command(cli._app)
                while hasattr(command, "commands") and words and not words[0].startswith("-"):
                    command = command.commands[words.pop(0)]
                assert_takes(command, words)


def assert_takes(command, words):
    flags = {flag for x in command.params for flag in (*x.opts, *x.secondary_opts)}
    assert {word for word in words if re.fullmatch(r"--[\w-]+|-\w", word)} <= flags | {"--help"}
