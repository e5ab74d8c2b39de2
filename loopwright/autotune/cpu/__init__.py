"""The tuning rules for CPUs. They read only index expressions, never an operator's name.

To add a rule that always pays, call it from `normalize`. To add a choice for the search to make,
give it a knob in `tiling`, apply it in `loops`, and estimate its effect in `estimate`.

    normalize   decides which stages there are: what is inlined, merged, hoisted or factored
    low_precision
                keeps operands narrow, and rewrites integer products for an intrinsic
    sketches    divides those stages into fusion groups; the search starts here
    fusion      decides which stages of a group run inside the blocks of another
    regions     estimates how much of each of those stages one block needs
    tiling      lists the knobs of one stage's loop nest, and turns their values into a plan
    loops       applies a plan with schedule primitives; `packing` does so for its copies
    scatters    the knobs, the estimate and the loops of a scatter
    step_blocks, prefix_scans
                the same for a scan that rereads its earlier rows, and for a running sum
    estimate    the analytic cost model; `register_tile` counts instructions, `traffic` bytes
    nests       adds up the estimates of stages that run in one another's blocks
    features    describes a plan to the learned model
    descent     finds the knob values with the lowest estimate, starting from `seeds`
"""
