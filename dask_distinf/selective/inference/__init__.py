"""Inference given a selection: estimands, noise models, sampling schemes, intervals and tests."""
