"""What gateway, client and worker share: commands, errors, limits, and the way to Redis."""

__version__ = "0.2.0"
