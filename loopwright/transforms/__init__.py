"""Function transformations for NumPy programs: differentiation (`grad`) and compilation (`jit`)."""
