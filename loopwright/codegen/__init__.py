"""Loop IR to machine code, C headers and shared libraries."""

__all__: list[str] = []
