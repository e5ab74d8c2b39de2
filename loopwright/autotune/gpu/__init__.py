"""The tuning rules for GPUs. They read only index expressions, never an operator's name.

To add a way to make a kernel, write a `Rule` in a file of its own, and list it in `_rules` in
`sketches`. To add a rewrite that always pays, call it from `normalize`.

    normalize    decides which stages there are: what is inlined, merged or hoisted
    sketches     lists the rules that apply to each stage; the search starts here
    rule         the interface of a rule, and helpers that several rules use
    elementwise  the rule for any stage, with threads along whichever axis is contiguous
    products     the rule for matrix products and convolutions, which `operands` recognizes
    rows         the rule for row reductions and their reader in one kernel, such as softmax
    transposes   the rule for a stage that reads along one axis and writes along another
    estimate     the analytic cost model
"""
