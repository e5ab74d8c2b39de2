"""`lw.jit`: traces a function into a graph, and runs that in its place."""

__all__: list[str] = []
