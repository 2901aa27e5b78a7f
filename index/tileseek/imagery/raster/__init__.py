"""Decoders with windowed reads."""
