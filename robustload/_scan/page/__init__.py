"""The HTML page of a scan or a report."""
