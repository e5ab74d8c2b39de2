"""The primitives: each with its type rule, its meaning in NumPy, and its definition in `te`."""

__all__: list[str] = []
