"""Isotonic regression on one feature."""
