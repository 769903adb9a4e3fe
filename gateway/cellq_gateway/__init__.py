"""The gateway: HTTP, SSE and WebSocket in front of the log. It keeps no state."""
