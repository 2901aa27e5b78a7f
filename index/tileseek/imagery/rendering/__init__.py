"""Conversion of raster values to 8-bit RGB."""
