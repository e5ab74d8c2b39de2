"""The table that turns each ATen operator into nodes. Importing a topic fills in its rows."""

from loopwright.bridges.torch.converters import (  # noqa: F401
    indexing,
    norms,
    pointwise,
    products,
    reductions,
    shapes,
    windows,
)
from loopwright.bridges.torch.converters.registry import (
    CONVERTERS,
    RuntimeCheck,
    UnsupportedError,
    convert,
    is_random,
    is_view,
)

__all__ = ["CONVERTERS", "RuntimeCheck", "UnsupportedError", "convert", "is_random", "is_view"]
