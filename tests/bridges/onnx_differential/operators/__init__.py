"""Importing this enters every recipe in `drawing.RECIPES`.

Recipes draw only what ONNX defines. Where one leaves some values out, it says why.
"""

from tests.bridges.onnx_differential.operators import (  # noqa: F401
    control,
    elementwise,
    indexing,
    layers,
    quantized,
    reductions,
    shapes,
    windows,
)
