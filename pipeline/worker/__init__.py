"""A worker: reads its shards, rewrites their rows, and writes their parts."""
