"""Fitted predictors, their SQL form, and prediction metrics."""
