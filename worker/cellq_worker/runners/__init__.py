"""Runners: a worker's child processes, which do the work that could hold it up or kill it.

A thread would share the worker's interpreter lock, its memory and its crashes. A runner has a limit on its
memory, and its death costs one command one try. `pool` is the worker's side, `child` is the runner's, and
`work` is what a runner is given to do.
"""
