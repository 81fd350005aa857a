"""Stock transformers models, run on packed rows over a paged KV cache."""
