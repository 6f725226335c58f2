"""Learning from rows that come in batches: `survey` reads them for the `tallies` that transforms' `states` need."""
