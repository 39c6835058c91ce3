"""Backends decide how dense blocks are compiled and run. Everything else is the runtime's."""
