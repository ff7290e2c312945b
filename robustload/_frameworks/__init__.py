"""What the loader must know of the frameworks that wrap or rebuild it. None is imported."""
