"""The formulas that operators and graphs share. `lib` is the module with the functions of `x`."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any


def silu(lib: ModuleType, x: Any) -> Any:
    return x * lib.sigmoid(x)


def gelu(lib: ModuleType, x: Any, approximate: bool) -> Any:
    if approximate:
        return 0.5 * x * (1 + lib.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + lib.erf(x * math.sqrt(0.5)))
