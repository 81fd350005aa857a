"""A job's input: its files, their columns, and the shards that they are cut into."""
