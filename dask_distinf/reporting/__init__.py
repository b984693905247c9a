"""Rendering of results: the HTML report, its plots, and terminal output."""
