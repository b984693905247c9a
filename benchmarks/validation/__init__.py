"""The coverage and size of every default, on samples from real tables. Run it with `make validate`."""
