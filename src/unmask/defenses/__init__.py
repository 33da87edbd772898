"""Training recipes, inference-time wrappers and the data of a reject class."""
