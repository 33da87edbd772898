"""The implementation of each workspace subcommand."""
