"""The `cellq` command, the launcher and the benchmark."""
