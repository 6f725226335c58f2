"""How to multiply by X, a block of rows at a time."""
