"""FAISS indexes, derived from the embeddings in the store."""
