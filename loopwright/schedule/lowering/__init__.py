"""Turns a schedule into loops."""
