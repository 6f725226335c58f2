"""Adapters from frames, formulas and files to the columns of a design.

`formulas` builds on `frames`. `files` yields frames, and knows nothing of formulas.
"""
