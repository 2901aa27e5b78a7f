"""Checks of an installation, an index and a GPU."""
