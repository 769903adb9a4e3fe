"""Snapshots: copies of a running cluster, kept in another bucket.

A snapshot is made from the bucket alone, so it costs the workers one round. It has each cell as a plain
SQLite file, named by the cell's last position, which every later snapshot shares until the cell changes.
"""
