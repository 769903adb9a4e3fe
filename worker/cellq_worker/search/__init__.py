"""Finding things, with no I/O but local files.

`words`, `query` and `segments` find events by their words. The rest scores memories and documents. What needs
numpy is not imported by a handler until its first search.
"""
