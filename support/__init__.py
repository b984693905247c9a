"""Data generators, partition layouts and simulations that tests and benchmarks share."""
