"""Differentiates tensor expressions. The derivatives are ordinary tensors.

forward     forward mode, `te.jvp`
reverse     reverse mode, `te.gradient`
elementary  differentiates one expression, in either mode
stages      the rules for reductions and scatters that both modes share
recurrences the rule for scans
inversion   solves a load's indices, so that its adjoint is a gather and not a scatter
padding     removes the guards from a long sum in an adjoint
batching    computes the gradients for many heads at once, as a Jacobian needs
repeatable  keeps a value's rounding the same in every stage, to find the winner of a maximum
"""

__all__: list[str] = []
