"""Documents. `layout` keeps them in records, `writing` changes them, and `searching` finds them."""
