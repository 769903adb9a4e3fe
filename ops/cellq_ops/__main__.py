"""`python -m cellq_ops` is the `cellq` command."""

from cellq_ops.cli import main

main()
