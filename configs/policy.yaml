# Costs are in any one unit. `expost policy configs/policy.yaml` prints what they imply.
version: 1
costs:
  bad: 10        # showing an unacceptable answer
  refuse: 2      # leaving the user without an answer; omit to always answer
  escalate: 0.8  # one human review; omit if nobody reviews
  sample: 0.02   # one more candidate
max_samples: 16
