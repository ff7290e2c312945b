"""One epoch in the main process: its order, its delivery, and its position for resuming."""
