"""The draft half of speculative decoding: strategies that guess the next tokens of each row.

`protocol.py` says what a strategy is, `registry.py` builds those that a job names, and `chain.py` combines them. The
strategies are in `suffix/`, `lookup/` and `models/`. Their drafts are verified in `engine/verification.py`.

`block_table.py`, `page_pool.py` and `prefix_index.py` keep account of a KV cache's pages, for the target too.
"""
