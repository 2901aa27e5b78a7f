"""What an index keeps on disk: SQLite, which is the truth, and FAISS, which is derived from it."""
