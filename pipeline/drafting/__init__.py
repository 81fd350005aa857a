"""Speculation strategies: one file each, and a registry."""
