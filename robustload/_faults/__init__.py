"""Faults: the facts of one, the decisions about it, and its count, its log line and its record.

Only `policy` and `outcome` decide anything, and they have no I/O, clock or state.
"""
