"""Number formats: how values are stored, and what the stored bits mean."""
