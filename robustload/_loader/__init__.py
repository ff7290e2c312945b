"""The public classes, `DataLoader` and `RobustDataset`, and `install`."""
