"""Adversarial examples in self-describing files, and their verification by a third party."""
