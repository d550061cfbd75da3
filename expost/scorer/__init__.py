"""The scorer: rendering, packing, training, calibration and the saved directory."""
