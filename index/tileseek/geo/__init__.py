"""Georeferencing, footprints and search areas in WGS84."""
