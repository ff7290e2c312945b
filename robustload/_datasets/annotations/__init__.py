"""Box annotations in four formats, read into one set of arrays. No image is opened here."""
