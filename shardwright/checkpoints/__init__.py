"""Finding, checking and lazily reading the files of a checkpoint."""
