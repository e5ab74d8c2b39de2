"""What a user sees of a tuning run: its progress bar, its result and its HTML report."""
