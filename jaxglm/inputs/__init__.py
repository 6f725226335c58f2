"""From what a user passes to checked rows on the host.

Every error names the argument, the place and the remedy.
"""
