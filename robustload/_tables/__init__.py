"""Text, tables and grids of numbers as people save them. Nothing here imports torch."""

from robustload._tables.frame import from_frame
from robustload._tables.grid import read_grid
from robustload._tables.messages import label_error, printable
from robustload._tables.table import Table, read_table
from robustload._tables.text import TextDecoder, fold, number, tidy

__all__ = [
    "Table",
    "TextDecoder",
    "fold",
    "from_frame",
    "label_error",
    "number",
    "printable",
    "read_grid",
    "read_table",
    "tidy",
]
