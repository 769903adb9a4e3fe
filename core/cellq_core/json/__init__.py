"""JSON that is kept byte for byte: whole in `jsontext`, and a piece at a time in `jsonstream`."""
