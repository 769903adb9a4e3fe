"""Ranking memories. It needs numpy, so it is imported at the first search, and not with the handlers."""
