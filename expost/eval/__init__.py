"""The demo, RLHF on a scorer's reward, studies and audits."""
