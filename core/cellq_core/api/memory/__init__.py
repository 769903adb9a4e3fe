"""Long-term memory. Its routes are Axonio's, and are written by hand in the gateway."""
