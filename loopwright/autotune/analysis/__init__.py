"""What the CPU's and the GPU's tuning rules share: facts about a program, and common rewrites.

Start at `stage`, which analyses each stage of a program. `sketch` defines what the rules of a
target give to the search. The rules themselves are in `autotune.cpu` and `autotune.gpu`.
"""
