"""From a frame's columns to a design's. Importing this loads neither pandas nor polars."""

from jaxglm.tables.frames.columns import column, is_frame
from jaxglm.tables.frames.encoder import FrameEncoder
from jaxglm.tables.frames.layout import Encoded
from jaxglm.tables.frames.levels import Gather, Labels, as_levels, labels, recode

__all__ = [
    "Encoded",
    "FrameEncoder",
    "Gather",
    "Labels",
    "as_levels",
    "column",
    "is_frame",
    "labels",
    "recode",
]
