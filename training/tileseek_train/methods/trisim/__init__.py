"""TriSim: training that detects and discards false negatives. See docs/methods/trisim.md."""
