"""The peers' libraries, imported when first called, so the workloads can be read without them."""

from functools import cache
from pkgutil import resolve_name

_resolved = cache(resolve_name)


class _Lazy:
    def __init__(self, path):
        self._path = path

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _Lazy(f"{self._path}.{name}")

    def __call__(self, *args, **options):
        return _resolved(self._path)(*args, **options)


jax, torch = _Lazy("jax"), _Lazy("torch")
jnp, functional = jax.numpy, torch.nn.functional
peers, pipeline_peers = _Lazy("benchmarks.peers"), _Lazy("benchmarks.pipelines.peers")
