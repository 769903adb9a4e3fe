"""cellq behind the storage interfaces of agent frameworks. Each module needs its framework's extra."""
