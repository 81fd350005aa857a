"""A run's rewrites in the formats that other tools read."""
