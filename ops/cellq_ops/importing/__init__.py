"""`cellq import`. `transcripts` reads a file into `conversation`s, and `loading` stores them.

`formats` and `sessions` know what products write, and `foreign` names what cellq cannot read. An export
document takes another way, through `reimport`.
"""
