"""The array type, its views, and how a NumPy call is dispatched."""
