"""The audit's phases, attack strategies and budget scheduler."""
