"""What each format's bytes say, read without a decoder.

A `parse` function touches its data only through `len` and slices, so it also works on a file that
is not in memory, and its time is bounded by the size of the data, whatever the data claims.
"""
