"""The HTTP server. It keeps the engine in a second process, so the two share no Python lock."""
