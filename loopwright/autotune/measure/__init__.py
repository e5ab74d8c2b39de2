"""Builds and times candidate schedules, on this machine or on a cluster."""
