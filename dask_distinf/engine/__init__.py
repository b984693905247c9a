"""Execution: a `Dataset` runs a `Reduction` on a `PartitionSource`. No other package builds Dask graphs."""
