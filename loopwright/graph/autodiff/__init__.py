"""Automatic differentiation of anything built from primitives: one table of rules, two modes."""

__all__: list[str] = []
