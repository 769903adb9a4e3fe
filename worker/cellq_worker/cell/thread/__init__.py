"""What makes a LangGraph thread a cell like any other. `cellq_core.threads` has the layout of its records.

`marks` ties those records to the history, so that they follow a restore and a fork. `values` reads messages
out of them, and `conversation` keeps the events equal to those of the latest checkpoint. `runs` lets a
listing find a run's thread. `ownership` keeps a user's records and the thread's out of each other's way.
`keeping` is where the handlers come in.

Records can be anything that a commit or an import has set. So whatever does not parse counts as unreadable,
and never as an error.
"""
