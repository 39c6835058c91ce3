"""Running an engine: requests, scheduling, the paged cache and the ranks."""
