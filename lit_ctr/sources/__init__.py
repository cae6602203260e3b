"""Readers that stream files, tables and datasets as chunks of polars frames. Does not import torch."""

from lit_ctr.sources.factory import Rows, SourceCache, open_source
from lit_ctr.sources.file import ReadOptions
from lit_ctr.sources.source import CHUNK_ROWS, Chunk, Source, TableReader

__all__ = [
    "CHUNK_ROWS",
    "Chunk",
    "ReadOptions",
    "Rows",
    "Source",
    "SourceCache",
    "TableReader",
    "open_source",
]
