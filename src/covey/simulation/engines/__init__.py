"""Engines run jobs somewhere."""
