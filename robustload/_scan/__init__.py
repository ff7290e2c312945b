"""Checks of a dataset before training, and of a quarantine directory after it.

`run.py` takes a scan through its steps, each of which adds to one `Project`:

1. `layouts/` recognises the parts that were named, such as the images and boxes of each split.
2. A class in `sources/` opens the parts of one kind, and their samples make up the `Catalog`.
3. `files/` has workers decode the samples' files, and compares them.
4. The sources check their labels, and write the code that loads the data.

`report.py` reads a quarantine directory instead. Both end in `Findings`, which `text.py` and
`page/` show. `export/` makes a clean project. Importing this loads neither torch nor a decoder.
"""
