"""Caption files, and the built-in scene descriptions."""
