"""One module for each kind of dataset that a scan takes, and the helpers that they share."""
