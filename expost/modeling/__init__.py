"""Devices, checkpoints and CPU kernels that scorers and generators share."""
