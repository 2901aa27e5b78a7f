"""Detection of mismatched captions, and of images duplicated across splits."""
