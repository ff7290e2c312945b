"""A `Source` for each kind of dataset that a scan takes, and the code that a scan suggests."""
