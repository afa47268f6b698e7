"""Resamplers, and the one loop that fits a model on each of their splits."""
