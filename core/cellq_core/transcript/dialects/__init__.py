"""One module for each product's spelling of a message. `messages` tells which of them a payload is in."""
