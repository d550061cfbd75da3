"""Obtain labels: from a judge model, or from people."""
