"""Runs a compiled graph."""
