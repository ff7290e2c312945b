"""Checks of a dataset before training, and of a quarantine directory after it.

`run.py` is where a scan starts. `layouts/` recognises a project's parts, a class in `sources/`
opens the parts of one kind, and the `Scanner` in `engine.py` has workers decode their files. All
ends up in one `Findings`, with the code from `program.py`. `text.py`, `page/` and `api.py` show it.
`export/` makes a clean project from it. Importing this package loads neither torch nor a decoder.
"""
