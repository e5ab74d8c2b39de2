"""The passes for a GPU. They turn loops that any order could run into the code of one thread.

Up to `bind_threads`, a function still means what it would if its loops ran in turn.
"""

__all__: list[str] = []
