"""`scan --export`: the scanned project again, in another folder, without its errors and leaks.

`selection.py` chooses the samples. `plan.py` works out every file of the export, with the copies
that `documents.py` filters, and only then does `writing.py` make them.
"""
