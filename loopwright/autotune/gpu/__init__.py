"""Rules that schedule a program for a GPU. As on a CPU, they read only the index expressions.

stages      first settles which stages there are: what is inlined, merged or hoisted
space       lists the rules that may make a kernel of each
products    a reduction whose outputs share operands: tiles in shared memory, and tensor cores
sweeps      any stage, with its threads along whichever axis is contiguous
rows        row reductions and their reader, in one kernel
transposes  a stage that reads along one axis and writes along another
estimate    what a launch is likely to cost
"""

__all__: list[str] = []
