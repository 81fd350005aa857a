"""Runs stock transformers models on packed rows, with paged attention.

`loading` reads a checkpoint, `assembly` gives it the fastest kernels that pass `checks`, and `runner.ModelRunner` runs
one `step.Step` at a time. `step`, `compatibility` and `eagle.config` can be imported without torch.
"""
