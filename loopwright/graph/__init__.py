"""Whole models: a graph of typed nodes, and the functions that build one.

Each function takes nodes, NumPy arrays and numbers. Given no node, it returns an array. Operands
broadcast as in NumPy, and promote as in `te`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from loopwright.graph import collectives
from loopwright.graph.autodiff.transforms import gradient, jvp
from loopwright.graph.control import cond, scan, while_loop
from loopwright.graph.graph import Graph
from loopwright.graph.ir.node import Node, Operand, Value, constant, input
from loopwright.graph.ir.printer import constants_of
from loopwright.graph.ir.verify import verify
from loopwright.graph.ops.calls import host, kernel
from loopwright.graph.ops.derived import *
from loopwright.graph.ops.moves import along_axis, concatenate, gather, scatter
from loopwright.graph.ops.pointwise import *
from loopwright.graph.ops.reductions import (
    argmax,
    argmin,
    cumprod,
    cumsum,
    max,
    min,
    overlap_add,
    prod,
    sum,
)
from loopwright.graph.ops.sizes import arange, as_size
from loopwright.graph.ops.sorting import argsort, sort, top_k
from loopwright.graph.ops.updates import dynamic_update_slice
from loopwright.graph.ops.views import broadcast_to, reshape, strided_slice, transpose, windows
from loopwright.graph.parser import parse
from loopwright.ir.sizes import Size

if TYPE_CHECKING:
    from loopwright.graph.compile.tuning import GraphTuning
    from loopwright.graph.runtime.executable import Executable
    from loopwright.graph.runtime.profile import Profile
    from loopwright.graph.runtime.state import StatefulExecutable

__all__ = [  # noqa: RUF022  the reference shows them in this order
    # graphs
    "Graph", "Node", "input", "constant", "verify", "gradient", "jvp", "Executable", "Profile",
    "StatefulExecutable", "GraphTuning", "Operand", "Value", "parse", "constants_of",
    # arithmetic
    "add", "subtract", "multiply", "divide", "floor_divide", "trunc_divide", "mod", "fmod", "power",
    "negative", "abs", "sign", "maximum", "minimum", "clip", "floor", "ceil", "round", "trunc",
    "copysign", "cast", "bitcast",
    # comparisons and bits
    "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan", "isinf",
    "where", "bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift",
    # elementary functions and activations
    "sqrt", "rsqrt", "hypot", "exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "sin", "cos",
    "tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "tanh", "arcsinh", "arccosh",
    "arctanh", "erf", "sigmoid", "relu", "gelu", "silu", "softplus",
    # shapes
    "full", "reshape", "expand_dims", "squeeze", "transpose", "moveaxis", "broadcast_to",
    "strided_slice", "slice_along", "flip", "split", "concatenate", "stack", "pad", "tile",
    "repeat",
    # indices
    "take", "gather", "scatter", "dynamic_update_slice", "along_axis", "sort", "argsort", "top_k",
    # reductions
    "sum", "prod", "max", "min", "mean", "var", "argmax", "argmin", "cumsum", "cumprod",
    "logsumexp",
    # products and windows
    "matmul", "einsum", "conv", "conv_transpose", "max_pool", "avg_pool", "windows", "overlap_add",
    "resize",
    # rows
    "softmax", "log_softmax", "layer_norm", "rms_norm", "batch_norm", "attention",
    # sizes and control flow
    "Size", "arange", "as_size", "cond", "scan", "while_loop",
    # calls
    "kernel", "host", "collectives",
]  # fmt: skip

# These load the compiler, which building a graph does not need.
_LAZY = {
    "Executable": "runtime.executable",
    "GraphTuning": "compile.tuning",
    "StatefulExecutable": "runtime.state",
    "Profile": "runtime.profile",
}


def _load(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


if not TYPE_CHECKING:  # so that a misspelt name is still a type error
    __getattr__ = _load
