"""Turn indices into a batch: load, retry, rescue, check, collate. Runs where the dataset is."""
