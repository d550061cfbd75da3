"""Matplotlib figures and HTML reports."""
