"""Tensor intrinsics: code that does the work of a whole loop nest, for `tensorize`.

intrinsic   what an intrinsic is: a definition, an implementation, CPU features and a cost
matching    whether a loop nest does what an intrinsic does, and with which operands
dots, wmma  the built-in ones for CPUs and for GPUs
catalog     finds those by name or by target
"""
