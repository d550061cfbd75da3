# The setting of Oko et al. (2026), on an instance of our own. docs/distortion.md has the other keys.
kind: distortion
beta: 10
mismatch: 11.5
budget: 0.143
