"""Learning from rows that come in batches, in memory that does not grow with them.

`survey` reads the rows for the `tallies` that the transforms' `states` need.
"""
