"""Compiles a graph: cuts it into kernels, plans their memory, and builds or tunes them."""
