"""Rules that read the structure of index expressions, and offer schedules for it.

normal      first settles which stages there are: what is inlined, merged, hoisted or factored
structure   reads a stage: its strides, its arithmetic, the axes that can act as one
tiling      lists the ways to tile one stage, which cover products, maps and row reductions
fusion      lists which stages run inside the blocks of another
cost        estimates a tiling, with `traffic` for its use of the caches
loops       carries a tiling out with the public primitives, and `packing` its copies
"""

__all__: list[str] = []
