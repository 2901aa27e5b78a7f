"""The tile grid, and sequential reading of its windows."""
