"""Fit calibrators, and report on their quality."""
