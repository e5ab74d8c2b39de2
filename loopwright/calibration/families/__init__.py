"""The families of generated programs. Each is a function from a `Draw` to an output."""
