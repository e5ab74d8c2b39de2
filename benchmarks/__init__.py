"""Loopwright beside the libraries that it competes with. `make bench` runs it."""
