"""Policies, the decision logic, tuning and certification, and the service."""
