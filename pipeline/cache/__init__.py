"""A domain's static cache in storage: immutable segments, and numbered versions that list them."""
