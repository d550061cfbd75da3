"""Strategies that draw and score candidates for a live request."""
