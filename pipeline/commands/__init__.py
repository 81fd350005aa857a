"""What the commands other than `run` do. `cli` parses their options and prints their results."""
