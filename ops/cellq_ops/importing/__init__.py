"""`cellq import`. `transcripts` reads a file, `formats` knows what products write, and `loading` stores it.

An export document takes another way, through `reimport`.
"""
