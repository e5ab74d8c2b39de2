"""Function transformations for NumPy programs: derivatives, `vmap`, loops and `jit`."""
