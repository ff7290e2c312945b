"""How a worker process is started, and given the dataset."""
