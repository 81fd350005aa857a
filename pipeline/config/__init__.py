"""The job: its keys, its file and its prompt fields."""
