"""Derivatives of anything that is built from primitives: one table of rules, and two tracers."""

__all__: list[str] = []
