"""Metrics, scorers and cross-validated reports."""
