"""Compiles a graph: cuts it into kernels, plans their memory, and builds or tunes them.

`fusion` groups the nodes, `programs` turns each group into `te`, `kernels` compiles that, and
`segments` links the kernels over one arena. `compiling` drives them all.
"""
