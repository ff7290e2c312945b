"""A loader's samplers: what they imply, and the indices that they give."""
