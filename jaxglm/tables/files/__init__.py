"""CSV, TSV and Parquet files. A scan joins `TableFile`s, each read by `delimited` or `parquet`."""

from jaxglm.tables.files.scanning import Scan, scan
from jaxglm.tables.files.writing import write_table

__all__ = ["Scan", "scan", "write_table"]
