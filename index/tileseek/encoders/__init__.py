"""Bundles, and the encoders that run them without torch."""
