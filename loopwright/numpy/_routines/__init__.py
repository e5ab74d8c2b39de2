"""The overrides of NumPy's functions for traced arrays, grouped by subject."""
