"""Formulas: `syntax` parses it, `evaluation` runs it, and `encoder` keeps what it learned."""

from jaxglm.tables.formulas.encoder import FormulaEncoder, check_formula
from jaxglm.tables.formulas.syntax import referenced_columns, text_columns

__all__ = ["FormulaEncoder", "check_formula", "referenced_columns", "text_columns"]
