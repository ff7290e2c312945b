"""How a dataset reads its images: by which reader, in which range, and turned which way."""
