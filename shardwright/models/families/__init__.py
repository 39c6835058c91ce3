"""The model families. To add one, write its file and list it in `registry.py`."""
