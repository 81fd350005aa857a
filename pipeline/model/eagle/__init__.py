"""EAGLE-3 heads: their files, their one layer, and the target's features that they read."""
