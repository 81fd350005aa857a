"""Looking over a stored run: `redraft verify` and `redraft retry`."""
