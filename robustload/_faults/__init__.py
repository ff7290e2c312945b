"""What can go wrong, what follows from it, and the records of it. Nothing here imports torch."""
