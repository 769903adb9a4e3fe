"""One module per topic. Each is imported at start and registers its commands with `registry`."""
