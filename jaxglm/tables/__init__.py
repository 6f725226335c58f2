"""Adapters from frames, formulas and files to the columns of a design.

`formulas` builds on `frames`. `files` only yields frames, and imports neither.
"""
