"""The search for the smallest adversarial distance of each image."""
