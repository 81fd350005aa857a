"""The driver: plans a run, deals its shards to workers, and replaces workers that die."""
