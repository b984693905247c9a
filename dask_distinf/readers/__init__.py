"""Listing, filtering and decoding of Parquet datasets."""
