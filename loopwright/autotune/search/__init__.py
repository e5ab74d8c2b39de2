"""Decides which schedules to measure, or picks one without measuring."""
