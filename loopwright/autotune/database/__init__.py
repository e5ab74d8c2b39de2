"""The tuning log (`records`), and the form in which it stores a schedule (`recipe`)."""
