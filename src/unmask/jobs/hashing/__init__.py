"""Digests of the values, files and code that results depend on."""
