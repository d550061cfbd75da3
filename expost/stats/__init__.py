"""Metrics, intervals and estimators, in NumPy and SciPy."""
