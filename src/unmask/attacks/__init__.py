"""Adversarial attacks, with their threat model, success criterion and verification."""
