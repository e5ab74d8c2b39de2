"""The tuning log, and the schedules that it stores."""
