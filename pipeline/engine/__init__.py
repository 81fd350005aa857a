"""The inference engine: continuous batching over a paged KV cache, with speculative decoding. It knows only tokens.

Start at `DecodeLoop.step` in `loop.py`. Drafts come from `drafting/`, and are verified in `verification.py`.
"""
