"""Adapters from frames, formulas and files to the columns of a design."""
