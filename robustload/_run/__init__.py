"""`robustload run`: have a program, and each Python process that it starts, call `install`.

The launcher puts `startup/` on `PYTHONPATH`, so every such process runs the `sitecustomize` there.
That waits for torch to be imported, and then starts `inside`.

| module | job |
| --- | --- |
| `inside` | Installs the options in one process, and follows its loaders. |
| `notes` | What the processes leave in a folder for the launcher, beside their loaders' totals. |
| `summary`, `suggestions` | What the launcher prints at the end, from those. |
| `death`, `last_batch`, `odd_sample` | What the data had to do with a program's death. |
| `check` | `--check`: a loader's first batches against torch's. |
| `label_spec` | `--labels`: a spec from its text. |
"""

VARIABLE = "ROBUSTLOAD_RUN"
"""Holds JSON: the loader's `options`, the `folder` for the notes, and the batches to `check`."""
CALLER = "robustload run"
