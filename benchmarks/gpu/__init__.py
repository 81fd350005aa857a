"""`python -m benchmarks.gpu`. A borrowed GPU machine has few packages, so nothing here imports `benchmarks.common`."""
