"""Turns a schedule into loop IR. Start at `lower`, which drives `placement` for the stages."""
