"""Lets `import loopwright.numpy.ma` give `numpy.ma`, and so for each module that has no mirror."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

_PREFIX = "loopwright."


class Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if not name.startswith(f"{_PREFIX}numpy.") or "._" in name:
            return None
        own = Path(__file__).parent.joinpath(*name.split(".")[2:])
        if own.is_dir() or own.with_suffix(".py").exists():
            return None
        return ModuleSpec(name, self) if find_spec(name.removeprefix(_PREFIX)) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(module.__name__.removeprefix(_PREFIX))
