"""Functions of functions of arrays: `grad` and its kin, and `jit`."""
