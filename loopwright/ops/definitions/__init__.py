"""Operators that are made of primitives, each defined once for both `ops` and `graph`.

A definition takes `xp`, a `Namespace` of primitives, and then its arguments:

    @rounded_once
    def silu(xp: Namespace, x: Value) -> Value:
        return x * xp.sigmoid(x)

To publish it, add `silu = on_tensors(...)` to `ops/__init__.py` and `silu = on_nodes(...)` to
`graph/ops/derived.py`, and list it in `__all__` there and in `graph/__init__.py`. It needs no
derivative, type rule or schedule: the primitives have those.
"""
