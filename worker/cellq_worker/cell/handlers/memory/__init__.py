"""A workspace's memories. `store` holds one branch's rows; the other modules handle commands, by topic."""
