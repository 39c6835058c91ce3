"""Checking a built engine against transformers."""
