"""Bridges from other frameworks: they translate ONNX and PyTorch models into graphs.

Each bridge has a `converters` package, with one function for each operator that it supports. What
the converters of both need is in `common`.
"""

__all__: list[str] = []
