"""Derivatives of index expressions, as ordinary tensors.

batching    many heads at once, as for a Jacobian
elementary  the derivative of each operation, and of a whole expression in either direction
inversion   turns "each point adds to the element that it read" into a sum for each element
forward     `te.jvp`, stage by stage
padding     lets a long guarded sum run as fast as a plain one
repeatable  values that no schedule rounds differently, to find the winner of a maximum
reverse     `te.gradient`, stage by stage
stages      what both need to know of reductions and scatters
recurrences the same for scans
"""

__all__: list[str] = []
