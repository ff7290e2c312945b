"""Checks of a dataset before training, and of a quarantine directory after it.

`run.py` is where a scan starts. A module in `sources/` lists the files of one kind of dataset, the
`Scanner` in `engine.py` has workers decode them, and everything ends up in one `Findings`, which
`text.py` and `page/` show. Importing this package loads neither torch nor a decoder.
"""
