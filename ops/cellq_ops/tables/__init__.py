"""A workspace as two tables of files, `events/` and `cells/`, that the change feed keeps up to date.

`rows` says what is in them, `files` writes and reads one *part* of a table, `folder` records which part
has which cell, and `refresh` does the work. A cell is whole in one part, of the same number in both tables.
"""
