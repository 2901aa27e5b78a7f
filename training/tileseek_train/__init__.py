"""Models, training, evaluation and export."""
