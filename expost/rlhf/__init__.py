"""KL-regularised RLHF through TRL."""
