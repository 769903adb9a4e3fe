"""How a call reaches the server: over `http` to a gateway, or `direct` onto Redis."""
