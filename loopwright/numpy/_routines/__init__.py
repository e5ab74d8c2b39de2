"""NumPy's functions, written for traced arrays."""
