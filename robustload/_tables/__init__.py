"""Text, tables and grids of numbers as people save them. Nothing here imports torch."""

from robustload._tables.grid import read_grid
from robustload._tables.table import Table, read_table
from robustload._tables.text import decode, fold, number, tidy

__all__ = ["Table", "decode", "fold", "number", "read_grid", "read_table", "tidy"]
