"""Diagnostics of gradient masking and of classifiers with a reject class."""
