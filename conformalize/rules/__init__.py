"""Calibration rules, which fit held-out scores to a calibration that gives bounds, sets or distributions."""
