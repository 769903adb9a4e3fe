"""The way to workers through Redis, which gateways, direct clients and jobs share.

`sender` runs a command and gives its result. It hands each message to `delivery`, which sends it in a batch
over a `connection`, and again if `probes` find it lost. `live` and `follow` give a cell's events as they
come.
"""
