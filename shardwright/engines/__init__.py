"""An engine on disk: its manifest, its ranks' files, and publishing them."""
