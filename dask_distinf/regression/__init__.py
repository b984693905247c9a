"""Regression beyond selection: generalized linear, quantile, isotonic and debiased fits."""
