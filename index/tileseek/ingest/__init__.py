"""From sources and captions to stored vectors."""
