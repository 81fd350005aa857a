"""A job from input to output folder: the shard plan, the driver and the worker."""
