"""Retrieval metrics of a preset, a run or a bundle."""
