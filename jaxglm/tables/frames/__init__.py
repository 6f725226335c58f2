"""From a frame's columns to a design's. Importing this loads neither pandas nor polars."""

from jaxglm.tables.frames.coding import DropFirst
from jaxglm.tables.frames.columns import check_row_order, column, is_frame, take_rows
from jaxglm.tables.frames.encoder import FrameEncoder
from jaxglm.tables.frames.layout import Encoded
from jaxglm.tables.frames.levels import Gather, Labels, as_classes, as_levels, labels, recode

__all__ = [
    "DropFirst",
    "Encoded",
    "FrameEncoder",
    "Gather",
    "Labels",
    "as_classes",
    "as_levels",
    "check_row_order",
    "column",
    "is_frame",
    "labels",
    "recode",
    "take_rows",
]
