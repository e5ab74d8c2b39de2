"""The PyTorch converters: one function for each ATen operator, which builds its graph nodes.

To add an operator, write a function like this one in the module for its topic. Every module here is
imported, so a new one needs no listing. `registry.py` says what the arguments are.

    @converts("permute")
    def _permute(op: OpCall, x: Any, dims: Sequence[int]) -> Any:
        return G.transpose(x, list(dims))
"""

from importlib import import_module
from pkgutil import iter_modules

for _topic in iter_modules(__path__):
    import_module(f"{__name__}.{_topic.name}")
