"""Measures schedules of generated programs, and makes the cost models that the package ships.

measure    adds this CPU's timings to measurements/
fit        fits one CPU's costs, for the analytic model, to its timings
train      trains the trees that correct the analytic model, on the timings of all CPUs
evaluate   gives the regret of both models on held-out programs, families and CPUs
regret     gives it on new programs, which it times on this CPU
"""
