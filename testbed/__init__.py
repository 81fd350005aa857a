"""What the tests and the benchmarks share: real servers on loopback, a stand-in backend, and workloads."""
