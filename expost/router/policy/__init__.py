"""The policy file, its rules, and its compiled form."""
