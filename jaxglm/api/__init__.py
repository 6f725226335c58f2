"""The verbs: `fit`, `sweep`, `fit_many`, `solve` and `load`."""
