"""Migrate a workspace of an earlier release."""
