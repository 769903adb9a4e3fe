"""Scoring memories and documents. It needs numpy, so it is imported at the first search, and not before."""
