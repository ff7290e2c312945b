"""Box annotations in six formats, read into one set of arrays. No image is opened here."""
