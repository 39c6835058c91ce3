"""The seeds of all that a pipeline draws at random. Each run's record has a copy."""

SEEDS = {"validate": 0, "benchmark": 0}
