"""Readers for the supported dataset formats."""
