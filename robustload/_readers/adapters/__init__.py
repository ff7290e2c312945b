"""One adapter for each library: where its reads enter, and how to shape our pixels like its own."""
