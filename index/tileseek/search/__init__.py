"""Ranking by the fused score."""
