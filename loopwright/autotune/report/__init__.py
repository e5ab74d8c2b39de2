"""What a user sees of a tuning run: its progress, its result and its report."""
