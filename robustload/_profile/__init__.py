"""`robustload profile`: where a sample's time goes, and the settings that load it fastest.

| module | job |
| --- | --- |
| `run`, `result` | Where a profile starts, with the order of the measurements; what it ends with. |
| `target` | The user's dataset or loader, and the settings that it starts with. |
| `bench` | Makes loaders over the target that survive bad samples and end in time. |
| `split`, `stacks` | A sample's time by part, from a profiler's call stacks. |
| `trial`, `search` | The speed under one choice of settings; which choices are tried. |
| `verdict`, `code`, `report` | The causes, the code to paste, and both as text or JSON. |

Samples are loaded only in child processes. Importing this package loads nothing else.
"""
