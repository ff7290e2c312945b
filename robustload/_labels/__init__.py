"""Label specs: what a label must look like, and what to say when it does not."""
