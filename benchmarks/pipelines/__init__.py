"""The kernels that people bring to a tensor compiler, against the libraries that have them.

Each is written the way that a user first would, with no hint to the compiler. A family's file has
our programs, their inputs and the answers in float64. `peers/` has a module for each library,
which only `race.py` imports. So this needs no peer:

    from benchmarks import pipelines

    row = pipelines.find("harris")
    args, inputs = row.program(), row.inputs()
    kernel = lw.compile(args)
    row.check(kernel(*inputs), row.expected(*inputs))
"""

from benchmarks.pipelines import (
    attention,
    filters,
    images,
    paths,
    products,
    selection,
    sparse,
    stencils,
)

ROWS = [
    *images.ROWS,
    *stencils.ROWS,
    *products.TRIANGLES,
    *sparse.ROWS,
    *attention.ROWS,
    *selection.ROWS,
    *products.SYMBOLIC,
]
MORE_ROWS = [
    *filters.ROWS,
    *stencils.MORE_ROWS,
    *paths.ROWS,
    *products.MORE_ROWS,
    *attention.MORE_ROWS,
]


def find(word):
    """The first row with `word` in its name."""
    rows = ROWS + MORE_ROWS
    for row in rows:
        if word.lower() in row.name.lower():
            return row
    raise LookupError(f"no row has {word!r} in its name. There are: {[x.name for x in rows]}.")
