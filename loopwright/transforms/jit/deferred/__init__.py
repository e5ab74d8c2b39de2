"""The deferred tier: Python runs as usual, and its array operations are recorded and fused."""
