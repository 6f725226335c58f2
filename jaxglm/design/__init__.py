"""How to multiply by X, a block of rows at a time.

`Matrix` is X as the user gave it, `Design` is X on a device, and `Block` is a few of its rows.
"""
