"""EAGLE-3 heads: one-layer drafters that read the target's hidden states. Only `head` needs torch."""
