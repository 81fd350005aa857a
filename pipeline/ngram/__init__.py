"""Finding where a run of tokens has occurred before."""
