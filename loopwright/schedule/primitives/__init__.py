"""What a user calls: stages, their primitives, and the trace that records the calls."""
