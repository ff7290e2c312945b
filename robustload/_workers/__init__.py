"""What runs a loader's tasks: a pool of supervised processes, or the main process itself.

| module | job |
| --- | --- |
| `protocol` | All that the main process and a worker say to each other. |
| `task`, `inline`, `pool` | A batch on its way, and the two things that run such tasks. |
| `worker`, `process` | One worker, and the process that does its work now. |
| `exits`, `trial` | Carry out the policy after a process has died or hung. |
| `starter`, `start/` | Start processes, and give them the dataset. |
| `worker_main`, `memory` | The life of a worker, and its watch on its own size. |
| `supervised_map` | The pool, for any function that may crash. |
"""
