"""Generates machine code from loop IR, and writes C headers and libraries for it."""
