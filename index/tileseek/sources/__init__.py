"""Discovery of the sources at a location: image files, band files, VRTs and STAC items."""
