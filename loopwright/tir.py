"""TVM's `tvm.tir`: the functions of `te`, under the names that they have there."""

# ruff: noqa: F403, F405

from functools import partial
from typing import TYPE_CHECKING

from loopwright.not_offered import raise_missing
from loopwright.te import expressions, indexdiv, indexmod, nearbyint, truncmod
from loopwright.te.expressions import *
from loopwright.te.reductions import comm_reducer, max, max_value, min, min_value, sum

__all__ = ["comm_reducer", "max", "max_value", "min", "min_value", "sum"]
__all__ += ["Select", "call_pure_extern", "indexdiv", "indexmod", "nearbyint", "truncmod"]
__all__ += expressions.__all__

Select = if_then_else
call_pure_extern = call_extern

if not TYPE_CHECKING:
    __getattr__ = partial(raise_missing, __name__)
