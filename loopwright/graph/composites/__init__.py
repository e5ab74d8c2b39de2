"""Operators that are made of primitives. The graph never sees their names."""

__all__: list[str] = []
