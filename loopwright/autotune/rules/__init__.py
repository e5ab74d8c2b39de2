"""Rules that read the structure of a stage's index expressions, and offer schedules for it."""

__all__: list[str] = []
