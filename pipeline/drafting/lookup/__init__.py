"""The strategies that look drafts up by n-grams of a fixed length: those of llama.cpp, and `nasd`."""
