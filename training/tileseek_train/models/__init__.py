"""The torch models, and the resolution and loading of their weights."""
