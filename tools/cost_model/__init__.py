"""Measures schedules of generated programs, and trains the cost models that the package ships.

python -m tools.cost_model measure --minutes 30   adds this CPU's timings to measurements/
python -m tools.cost_model train                  writes the costs of each CPU, and the trees
python -m tools.cost_model evaluate               holds out families of programs, and CPUs
"""
