"""Tests and standard errors of means whose rows may be dependent within clusters."""
