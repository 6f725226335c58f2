"""Formulas: `syntax` parses one, `evaluation` runs it, and `encoder` keeps what it learned.

formulaic takes longer to import than a small model takes to fit. So it is loaded only for a formula
that names one of its transforms or contrasts.
"""

from jaxglm.tables.formulas.encoder import FormulaEncoder, check_formula
from jaxglm.tables.formulas.names import possible_columns
from jaxglm.tables.formulas.syntax import referenced_columns, text_columns

__all__ = [
    "FormulaEncoder",
    "check_formula",
    "possible_columns",
    "referenced_columns",
    "text_columns",
]
