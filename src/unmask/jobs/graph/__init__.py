"""An experiment's jobs and their dependencies."""
