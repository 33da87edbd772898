"""The trainer, with its augmentation, validation, data parallelism and resume state."""
