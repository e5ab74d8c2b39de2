"""The API reference has every public name, with a docstring."""

import inspect
import re
from importlib import import_module

import griffe
import pytest

from tests.support import ROOT
from tools.manual.reference import MadeFunctions

TEXT = "".join(page.read_text() for page in sorted(ROOT.glob("docs/reference/*.md")))
SHOWN = re.findall(r"^::: (\S+)", TEXT, re.M)

# Their `__all__` serves the package around them, or holds the spellings that docs/tvm.md lists.
INTERNAL = {
    "loopwright.bridges.onnx.converters",
    *(f"loopwright.{name}" for name in ("contrib", "te.schedule", "testing", "tir")),
}


@pytest.fixture(scope="module")
def modules():
    """Each module with no private part in its path, as the site reads it."""
    extensions = griffe.load_extensions(MadeFunctions())
    pending = [griffe.load("loopwright", search_paths=[ROOT], extensions=extensions)]
    for module in pending:
        members = (x for name, x in module.members.items() if not name.startswith("_"))
        pending += (x for x in members if not x.is_alias and x.is_module)
    return {module.path: module for module in pending}


def test_each_module_that_exports_a_name_is_shown(modules):
    shown = {modules[path][x].canonical_path for path in SHOWN for x in exports(modules[path])}
    public = (module for path, module in modules.items() if path not in INTERNAL)
    exported = {module[x].canonical_path for module in public for x in exports(module)}
    assert sorted(exported - shown) == []


@pytest.mark.parametrize("path", SHOWN)
def test_each_public_name_has_a_docstring_of_its_own(modules, path):
    module, real = modules[path], import_module(path)
    is_mirror = path.startswith("loopwright.numpy") and hasattr(real, "__getattr__")
    as_in_numpy = dir(import_module(path.removeprefix("loopwright."))) if is_mirror else []

    def is_described(name):
        if name not in module.members:
            return name in as_in_numpy
        if module[name].is_module != inspect.ismodule(getattr(real, name)):
            return False
        text = module[name].docstring.value if module[name].docstring else ""
        of_its_class = (type(getattr(real, name)).__doc__ or "").strip()
        return text and text.splitlines()[0] != of_its_class.partition("\n")[0]

    assert [name for name in real.__all__ if not is_described(name)] == []


def exports(module):
    return [name for name in module.exports or () if name in module.members]
