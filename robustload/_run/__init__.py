"""`robustload run`: have a program, and each Python process that it starts, call `install`.

The launcher puts `startup/` on `PYTHONPATH`, so every such process runs the `sitecustomize` there.
That waits for torch to be imported and then calls `inside.py`, which installs the options and
writes each fault to a folder. The launcher reads the folder for its summary (`tally.py`).
"""

VARIABLE = "ROBUSTLOAD_RUN"
"""Holds JSON: the loader's `options`, and the `folder` for the tally."""
CALLER = "robustload run"
