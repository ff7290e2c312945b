"""Indices in, a batch out, in a worker or in the main process.

| module | job |
| --- | --- |
| `fetcher` | The way in: one batch, with its events and the changes of state. |
| `assemble` | The loop that makes a batch's `rows`: load, check, fill the holes, collate. |
| `source`, `indexed`, `stream` | Where samples come from. `cursor` and `pipelines` serve streams. |
| `checks`, `nones`, `odd_shapes` | Find the samples that have loaded, and do not fit. |
| `recovery` | The one loop that tries a failed sample again, as the policy says. |
| `holes` | What becomes of a lost sample's row. |
| `probes`, `reads` | Load other samples for evidence; hear what the image readers do. |
| `workspace`, `config`, `progress` | What these share, and what the supervisor can see. |
"""
