"""Run each as `python -m benchmarks.NAME` on an otherwise idle machine. docs/speed.md has the results."""
