"""Numbered upgrades of the index format."""
