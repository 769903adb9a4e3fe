"""Long-term memory, in the form of the Axonio (ClawDB) HTTP API."""
