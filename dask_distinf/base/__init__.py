"""Base classes of results and estimators, option validation, and the registry of methods."""
