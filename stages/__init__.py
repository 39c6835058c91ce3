"""The built-in stages. Each has a `run`, for its own process, and most a `survey`, for the parent."""
