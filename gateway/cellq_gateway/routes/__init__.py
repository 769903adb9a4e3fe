"""One module a topic. Each is found by itself; `cellq_gateway.routing` tells how to write one."""
