"""How a batch gets from a worker to the main process: shared buffers, and small messages."""
