"""The draft half of speculative decoding: strategies that guess the next tokens of each row.

`protocol.py` says what a strategy is, `registry.py` builds those that a job names, and `stack.py` chains them. The
strategies are in `suffix/`, `lookup/` and `models/`. Their drafts are verified in `engine/verification.py`.
"""
