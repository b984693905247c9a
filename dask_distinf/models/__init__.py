"""Regression building blocks that several method families share."""
