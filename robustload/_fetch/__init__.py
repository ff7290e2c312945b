"""Indices in, a batch out, in a worker or in the main process.

| module | job |
| --- | --- |
| `fetcher` | The way in: one batch, with its events and the changes of state. |
| `assemble`, `rows`, `nones`, `odd_shapes` | Load, check, fill the holes, collate. |
| `source`, `indexed`, `stream` | Where samples come from. `cursor` and `pipelines` serve streams. |
| `recovery` | The one loop that tries a failed sample again, as the policy says. |
| `probes`, `reads` | Load other samples for evidence; hear what the image readers do. |
| `workspace`, `config`, `progress` | What these share, and what the supervisor can see. |
"""
