"""Decoding of raster files, rendering to 8-bit RGB, and tiling."""
