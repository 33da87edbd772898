"""Robustness evaluation: the audit, single attacks, and their metrics."""
