"""The benchmark harness that `compare` and the repository's benchmarks share."""
