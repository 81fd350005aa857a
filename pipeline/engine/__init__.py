"""The decode loop: scheduling, the draft budget, sampling and verification."""
