"""Run, evaluate, tune and certify a policy on candidates that are already drawn."""
