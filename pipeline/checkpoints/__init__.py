"""Finding a job's models and pinning their versions, without loading weights."""
