"""Match names with files: a listed name with its image, and an image with its partner."""
