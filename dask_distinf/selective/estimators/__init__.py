"""The public estimators. Each describes its rule, and `fit_selective` does the work."""
