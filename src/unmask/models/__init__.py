"""Architectures, checkpoints, users' models, and running any of them safely and fast."""

CHECKPOINT_FILENAME = "model.safetensors"  # in the folder of a trained model
BEST_CHECKPOINT_FILENAME = "best.safetensors"  # beside it, unless the last epoch was the best
