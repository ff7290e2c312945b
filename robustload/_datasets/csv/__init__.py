"""From a table of file names and labels to its rows, its images and its targets."""
