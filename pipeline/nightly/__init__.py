"""The `redraft cache` commands."""
