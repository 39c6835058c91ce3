"""Hydra's config groups, the ready recipes and the JSON Schema that checks them."""
