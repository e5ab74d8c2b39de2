"""The tuning log (`records`), its `index`, and how it stores a schedule (`recipe`)."""
