"""The tuning rules for GPUs. They read only index expressions, never an operator's name.

To add a way to make a kernel, write a `Rule` in a file of its own, and list it in `_rules` in
`sketches`. To add a rewrite that always pays, call it from `normalize`.

    normalize       decides which stages there are: what is inlined, merged or rewritten
    sketches        lists the rules that apply to each stage; the search starts here
    rule, copies    the interface of a rule, and helpers that several rules use
    elementwise     the rule for any stage, with threads along whichever axis is contiguous
    products        what the rules for products and convolutions share; `operands` recognizes one
    register_tiles  the rule for a product by threads, and `tensor_cores` that for one by warps
    attention       the rule for two products with a softmax between them
    rows            the rule for row reductions and their reader in one kernel, such as softmax
    scans, scatters, transposes   the rules for those
    estimate        the analytic cost model
"""
